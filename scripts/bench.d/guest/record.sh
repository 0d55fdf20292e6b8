# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
#
# Writes the results.

# record NAME=VALUE...: a VALUE is a number, a [list] of them, or a word.
record() {
	local field value line=''
	for field; do
		value=${field#*=}
		[[ $value =~ ^(-?[0-9]+|\[.*\])$ ]] || value=\"$value\"
		line+="${line:+, }\"${field%%=*}\": $value"
	done
	echo "{$line}" >>/out/results
}
