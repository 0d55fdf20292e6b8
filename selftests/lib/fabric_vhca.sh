# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
#
# The part of fabric.sh that is particular to vhca.

FABRIC_VHCA=/sys/kernel/debug/ib_vhca

# fabric_adapter INDEX: sets REPLY to its name.
fabric_adapter() {
	REPLY=vhca$1
}

# fabric_read FILE: sets REPLY to the text of one of the simulator's files.
fabric_read() {
	read -rd '' REPLY <"$FABRIC_VHCA/$1" || [[ -n $REPLY ]]
}

# fabric_write FILE TEXT
fabric_write() {
	echo "$2" >"$FABRIC_VHCA/$1"
}

fabric_start_capture() {
	[[ ${FABRIC_CAPTURE-} ]] || return 0
	echo on >"$FABRIC_VHCA/capture" || return
	(
		cat "$FABRIC_VHCA/capture.pcapng" </dev/null 2>"$FABRIC_STATE/capture.errors" &
		echo $! >"$FABRIC_STATE/capture.pid"
	) >>"$FABRIC_CAPTURE"
}

# Returns when the file is complete.
fabric_stop_capture() {
	local pid

	read -r pid 2>/dev/null <"$FABRIC_STATE/capture.pid" || return 0
	rm "$FABRIC_STATE/capture.pid"
	echo off >"$FABRIC_VHCA/capture" &&
		fabric_wait "the capture to be saved" test ! -e "/proc/$pid/fd/1" || return
	fabric_value capture unread_bytes | grep -qx 0 ||
		fabric_error "the capture was not saved: $(<"$FABRIC_STATE/capture.errors")"
}

fabric_add_adapters() {
	local host options index=0

	modprobe -a ib_umad ib_vhca && fabric_start_capture || return
	for host; do
		[[ $host != enhanced* ]] || fabric_error "enhanced mode needs the lab's --hca mlx5" || return
		options=${FABRIC_ADAPTERS-}
		[[ $host == *:* ]] && options+=,${host#*:}
		[[ $host == ours* ]] && options+=,intree=0
		fabric_write add "vhca$index ${options//,/ }" ||
			fabric_error "cannot add vhca$index for '$host'" || return
		index=$((index + 1))
	done
}

# Prints "NUMBER ADAPTER" for each host that the in-tree driver may serve.
fabric_intree_hosts() {
	local path options

	for path in "$FABRIC_VHCA"/vhca*; do
		read -r options 2>/dev/null <"$path/options" || continue
		[[ $options != *intree=1* ]] || echo "$((${path##*/vhca} + 1)) ${path##*/}"
	done
}

fabric_remove_adapters() {
	local path status=0

	[[ -d $FABRIC_VHCA ]] || return 0
	for path in "$FABRIC_VHCA"/vhca*; do
		[[ ! -d $path ]] || fabric_write remove "${path##*/}" || status=1
	done
	fabric_check_violations || status=1
	fabric_stop_capture || status=1
	rmmod ib_vhca && return $status
}
