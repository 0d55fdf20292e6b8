# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
#
# The part of fabric.sh that is particular to the model of ConnectX. Its cards are there from the
# boot, and a fabric binds the driver to as many as it needs.

# fabric_adapter INDEX: sets REPLY to its name.
fabric_adapter() {
	read -r REPLY 2>/dev/null <"$FABRIC_STATE/adapter$1" || REPLY=${FABRIC_HCA}_$1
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
	local host options kind index=0 cards=()
	local -A used=([mlx4]=0 [mlx5]=0)

	echo 0 >/sys/bus/pci/drivers_autoprobe && modprobe ib_umad || return
	for host; do
		options=${FABRIC_ADAPTERS-} kind=$FABRIC_HCA
		[[ $host == *:* ]] && options+=,${host#*:}
		[[ ! $options =~ hca=(mlx[45]) ]] || kind=${BASH_REMATCH[1]} options=${options/"${BASH_REMATCH[0]}"/}
		[[ -d /sys/module/${kind}_ib ]] || modprobe "${kind}_ib" || return
		[[ $host != enhanced* || $kind == mlx5 ]] || fabric_error "only mlx5 has enhanced mode" || return
		REPLY=${kind}_$((used[$kind]++))
		echo "$REPLY" >"$FABRIC_STATE/adapter$index"
		index=$((index + 1))
		if [[ $host == intree* ]]; then
			# The in-tree driver has connected mode only where it cannot have the enhanced one.
			[[ $kind != mlx5 ]] || options+=,enhanced=0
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
	local path jobs=() job

	# mlx4_core sleeps for a second at the end.
	for path in /sys/bus/pci/drivers/mlx?_core/0000:*; do
		[[ -e $path ]] || continue
		echo "${path##*/}" >"$path/driver/unbind" &
		jobs+=($!)
	done
	for job in "${jobs[@]}"; do
		wait "$job" || return
	done
	fabric_check_violations
}
