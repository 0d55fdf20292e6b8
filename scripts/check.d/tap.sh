# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
#
# TAP for tests in bash. The caller sets OUTPUT to a scratch file.

number=0 failures=0

# run COMMAND...: keeps its status, and its output and errors together.
run() {
	status=0
	"$@" </dev/null >"$OUTPUT" 2>&1 || status=$?
}

# ended STATUS PATTERN: the last command gave this status, and said this.
ended() {
	[[ $status == "$1" ]] && grep -qE -- "$2" "$OUTPUT"
}

# expect NAME COMMAND...
expect() {
	if "${@:2}"; then
		echo "ok $((++number)) $1"
	else
		echo "not ok $((++number)) $1"
		tail -n 40 "$OUTPUT" | awk '{ print "    " $0 }'
		failures=$((failures + 1))
	fi
}

finish() {
	echo "1..$number"
	((failures == 0))
}
