# SPDX-License-Identifier: GPL-2.0
#
# Prints "PASSED FAILED" for one job's log. Takes the job's exit `status`, and its
# `kind`: "cases" if it prints TAP, "whole" if its status is all that it has.

function count(line) {
	if (line ~ /^(# )?not/ || toupper(line) ~ /# *(SKIP|XFAIL|TODO)/)
		return ++failed
	++passed
	return 0
}

kind != "cases" { next }

# kselftest's runner puts "# " before a program's own cases...
/^# (not )?ok [0-9]/ {
	nested++
	if (count($0))
		nested_failed++
}

# ...and then gives a line for the program, which counts only if it adds news.
/^(not )?ok [0-9]/ {
	if (!nested || (!nested_failed && (/^not/ || /# SKIP/)))
		count($0)
	nested = nested_failed = 0
}

END {
	if (kind != "cases" && status == 0)
		passed = 1
	if (!failed && (status != 0 || !passed))
		failed = 1
	print passed + 0, failed + 0
}
