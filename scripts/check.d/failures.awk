# SPDX-License-Identifier: GPL-2.0
#
# Prints from a failed job's log what failed and why, in no more than `most` lines.

function fail(name) {
	names[++failures] = name
	reasons[failures] = reason
	reason = ""
}

{
	last[NR % most] = line = $0
	sub(/^(# )+/, "", line)
}

# kselftest's runner repeats, for the whole program, that a case has failed.
/^(not )?ok [0-9]/ {
	is_repeated = nested_failure
	nested_failure = 0
	if (is_repeated)
		next
}

line ~ /^not ok [0-9]/ || (line ~ /^ok [0-9]/ && toupper(line) ~ /# *(SKIP|XFAIL|TODO)/) {
	nested_failure = /^# /
	fail(line)
	next
}

line ~ /^ok [0-9]/ { reason = "" }

/^lab: FAILED/ { fail(line) }

# A case's first complaint is the one that matters. In a traceback it is the line that is not indented.
reason == "" && (line ~ /^Check failed/ || (sub(/^(Defer )?Exception\| /, "", line) && line ~ /^[^ ]/)) {
	if (line !~ /^Traceback/)
		reason = line
}

END {
	shown = failures > most ? most - 1 : failures
	spare = most - failures
	for (n = 1; n <= shown; n++) {
		print names[n]
		if (reasons[n] != "" && spare-- > 0)
			print "  " reasons[n]
	}
	if (shown < failures)
		print "and " failures - shown " more"
	for (n = NR - most + 1; !failures && n <= NR; n++)
		if (n > 0)
			print last[n % most]
}
