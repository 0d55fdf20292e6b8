# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
#
# The part of fabric.sh that is particular to the model of ConnectX. Its cards are there from the
# boot, and a fabric binds the driver to as many as it needs.

# fabric_adapter INDEX: sets REPLY to its name.
fabric_adapter() {
	REPLY=${FABRIC_HCA}_$1
}

fabric_connectx() {
	python3 -ISB "${BASH_SOURCE[0]%/*}/connectx.py" "$@"
}

# fabric_read FILE: sets REPLY to the text of one of the model's files.
fabric_read() {
	REPLY=$(fabric_connectx read "$1")
}

# fabric_write FILE TEXT
fabric_write() {
	fabric_connectx write "$1" "$2"
}

fabric_add_adapters() {
	local host options index=0 cards=()

	echo 0 >/sys/bus/pci/drivers_autoprobe && modprobe -a ib_umad "${FABRIC_HCA}_ib" || return
	for host; do
		options=${FABRIC_ADAPTERS-}
		[[ $host == *:* ]] && options+=,${host#*:}
		fabric_adapter $((index++))
		if [[ $host == intree* ]]; then
			# The in-tree driver has connected mode only where it cannot have the enhanced one.
			options+=,enhanced=0
			echo "$index $REPLY" >>"$FABRIC_STATE/intree"
		fi
		cards+=("$REPLY ${options//,/ }")
	done
	fabric_connectx add "${cards[@]}"
}

# Prints "NUMBER ADAPTER" for each host on which the in-tree driver may have connections.
fabric_intree_hosts() {
	[[ ! -e $FABRIC_STATE/intree ]] || cat "$FABRIC_STATE/intree"
}

fabric_remove_adapters() {
	local path

	for path in /sys/bus/pci/drivers/mlx?_core/0000:*; do
		[[ ! -e $path ]] || echo "${path##*/}" >"$path/driver/unbind" || return
	done
	fabric_check_violations
}
