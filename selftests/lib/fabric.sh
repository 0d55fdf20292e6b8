#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# Builds and removes a fabric of vhca adapters. Source it, or run it as a command:
#
#   fabric_up HOST...             fabric.sh up ours ours:dma=virtual,ports=2 intree
#   fabric_counter NUMBER NAME    fabric.sh counter 1 rc_tx_packets
#   fabric_down                   fabric.sh down
#
# A HOST is a driver, "ours" or "intree", with its adapter's options after a colon. Host N is the
# namespace hostN. Its ib0 is port 1 of vhca<N-1>, with 192.0.2.N/24 and 2001:db8::N/64. opensm runs
# on vhca0.
#
#   FABRIC_PARAMS          parameters for ib_ipoib_rs
#   FABRIC_INTREE_PARAMS   parameters for ib_ipoib
#   FABRIC_ADAPTERS        options for every adapter, such as profile=connectx5
#   FABRIC_MODE            connected (default) or datagram
#   FABRIC_LINK            up (default), or down to leave that last step to the caller
#   FABRIC_CAPTURE         a file to which the fabric's packets are added, as pcapng
#   FABRIC_TIMEOUT         seconds to wait for each step (default 120)
#
# Starting a program is slow under emulation, so builtins do the work where they can.

FABRIC_STATE=/run/fabric
FABRIC_VHCA=/sys/kernel/debug/ib_vhca

fabric_error() {
	echo "fabric: $*" >&2
	return 1
}

# fabric_wait WHAT COMMAND...: polls until COMMAND succeeds.
fabric_wait() {
	local what=$1 deadline=$((SECONDS + ${FABRIC_TIMEOUT:-120}))

	shift
	until "$@"; do
		((SECONDS < deadline)) || fabric_error "timed out waiting for $what" || return
		sleep 0.2
	done
}

# fabric_file_is FILE TEXT
fabric_file_is() {
	local line

	read -r line 2>/dev/null <"$1" && [[ $line == "$2" ]]
}

# fabric_value FILE NAME: prints one count from a file of "name value" lines.
fabric_value() {
	local text name value

	read -rd '' text <"$1" || [[ -n ${text-} ]] || return
	while read -r name value; do
		if [[ $name == "$2" ]]; then
			echo "$value"
			return
		fi
	done <<<"$text"
	fabric_error "$1 has no count named '$2'"
}

fabric_counter() {
	[[ $# == 2 && $1 =~ ^[1-9][0-9]*$ ]] || fabric_error "usage: counter HOST-NUMBER NAME" || return
	fabric_value "$FABRIC_VHCA/vhca$(($1 - 1))/port1/counters" "$2"
}

fabric_check_arguments() {
	local host module

	(($# >= 1 && $# <= 254)) || fabric_error "a fabric has 1 to 254 hosts, not $#" || return
	for host; do
		[[ $host =~ ^(ours|intree)(:|$) ]] ||
			fabric_error "'$host' is neither ours[:OPTIONS] nor intree[:OPTIONS]" || return
	done
	[[ ${FABRIC_MODE:-connected} =~ ^(connected|datagram)$ ]] ||
		fabric_error "FABRIC_MODE is connected or datagram, not '$FABRIC_MODE'" || return
	[[ -d $FABRIC_STATE ]] && return
	for module in ib_ipoib ib_ipoib_rs; do
		[[ ! -d /sys/module/$module ]] ||
			fabric_error "$module is loaded and may be in use; unload it first" || return
	done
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
	fabric_value "$FABRIC_VHCA/capture" unread_bytes | grep -qx 0 ||
		fabric_error "the capture was not saved: $(<"$FABRIC_STATE/capture.errors")"
}

fabric_add_adapters() {
	local host options index=0

	compgen -G '/sys/kernel/debug/*' >/dev/null ||
		mount -t debugfs none /sys/kernel/debug || return
	modprobe -a ib_umad ib_vhca && fabric_start_capture || return
	for host; do
		options=${FABRIC_ADAPTERS-}
		[[ $host == *:* ]] && options+=,${host#*:}
		[[ $host == ours* ]] && options+=,intree=0
		echo "vhca$index ${options//,/ }" >"$FABRIC_VHCA/add" ||
			fabric_error "cannot add vhca$index for '$host'" || return
		index=$((index + 1))
	done
}

# fabric_opensm ADAPTER [OPTION...]: starts the subnet manager that fabric_down will end.
fabric_opensm() {
	local guid

	read -r guid <"$FABRIC_VHCA/$1/port1/guid" || return
	printf '%s\n' "partition_config_file $FABRIC_STATE/partitions.conf" "sa_db_dump TRUE" \
		>"$FABRIC_STATE/opensm.conf" || return
	# The subshell keeps opensm out of the caller's jobs, where a bare "wait" would hang on it.
	(
		OSM_TMP_DIR=$FABRIC_STATE OSM_CACHE_DIR=$FABRIC_STATE \
			opensm -F "$FABRIC_STATE/opensm.conf" -g "$guid" -f "$FABRIC_STATE/opensm.log" -d2 "${@:2}" \
			</dev/null >"$FABRIC_STATE/opensm.out" 2>&1 &
		echo $! >"$FABRIC_STATE/opensm.pid"
	)
}

fabric_load_drivers() {
	local host index=0 hcas='' intree='' ours_params intree_params

	read -ra ours_params <<<"${FABRIC_PARAMS-}"
	read -ra intree_params <<<"${FABRIC_INTREE_PARAMS-}"
	for host; do
		if [[ $host == ours* ]]; then
			hcas+=${hcas:+,}vhca$index
		else
			intree=yes
		fi
		index=$((index + 1))
	done
	if [[ $intree ]]; then
		modprobe ib_ipoib "${intree_params[@]}" || return
		ours_params+=("hcas=$hcas")
	fi
	[[ -z $hcas ]] || modprobe ib_ipoib_rs "${ours_params[@]}"
}

# fabric_interface ADAPTER PORT: sets REPLY to the name of its interface in this namespace.
fabric_interface() {
	local path

	for path in "/sys/class/infiniband/$1/device/net/"*; do
		REPLY=${path##*/}
		fabric_file_is "$path/dev_port" $(($2 - 1)) && return
	done
	return 1
}

# Runs inside host number $1.
fabric_configure_host() {
	local conf=/proc/sys/net/ipv6/conf/ib0 ipv6='#'

	# A kernel may have been booted without IPv6.
	if [[ -d $conf ]]; then
		# Addresses are usable at once and outlive a link down, and an idle host is silent.
		echo 0 >$conf/accept_dad && echo 0 >$conf/router_solicitations &&
			echo 1 >$conf/keep_addr_on_down || return
		ipv6="address add 2001:db8::$1/64 dev ib0 nodad"
	fi
	echo "${FABRIC_MODE:-connected}" >/sys/class/net/ib0/mode || return
	ip -batch - <<-END || return
		link set lo up
		address add 192.0.2.$1/24 broadcast + dev ib0
		$ipv6
		link set ib0 ${FABRIC_LINK:-up}
	END
	[[ ${FABRIC_LINK:-up} == up ]] || return 0
	fabric_wait "carrier on host$1" fabric_file_is /sys/class/net/ib0/carrier 1 &&
		fabric_wait "host$1's ib0 to run" fabric_file_is /sys/class/net/ib0/operstate up
}

# fabric_attach NUMBER[:ADAPTER:PORT]...: makes ready hosts of interfaces in the first namespace.
fabric_attach() {
	local host number adapter port commands='' jobs=() job status=0

	for host; do
		[[ $host == *:* ]] || host+=:vhca$((host - 1)):1
		IFS=: read -r number adapter port <<<"$host"
		fabric_wait "$adapter's interface" fabric_interface "$adapter" "$port" || return
		[[ -e /run/netns/host$number ]] || commands+="netns add host$number"$'\n'
		commands+="link set $REPLY netns host$number name ib0"$'\n'
		echo "host$number" >>"$FABRIC_STATE/namespaces"
		fabric_wait "opensm to activate $adapter (see $FABRIC_STATE/opensm.log)" \
			fabric_file_is "/sys/class/infiniband/$adapter/ports/$port/state" "4: ACTIVE" ||
			return
	done
	ip -batch - <<<"$commands" || return
	for number in "${@%%:*}"; do
		FABRIC_MODE=${FABRIC_MODE-} FABRIC_LINK=${FABRIC_LINK-} FABRIC_TIMEOUT=${FABRIC_TIMEOUT-} \
			ip netns exec "host$number" "$BASH" -c "$(declare -f fabric_{error,wait,file_is,configure_host})
				    fabric_configure_host $number" &
		jobs+=($!)
	done
	for job in "${jobs[@]}"; do
		wait "$job" || status=1
	done
	return $status
}

# Replaces any earlier fabric. After a failure, what was built stays for inspection.
fabric_up() {
	local number numbers=()

	set -- "${@,,}"
	set -- "${@/#in-tree/intree}"
	fabric_check_arguments "$@" || return
	fabric_down || true
	mkdir -p "$FABRIC_STATE" || return
	for ((number = 1; number <= $#; number++)); do
		numbers+=("$number")
	done
	fabric_add_adapters "$@" && fabric_opensm vhca0 && fabric_load_drivers "$@" &&
		fabric_attach "${numbers[@]}"
}

fabric_stop_opensm() {
	local pid

	read -r pid 2>/dev/null <"$FABRIC_STATE/opensm.pid" || return 0
	# It has nothing to save, and takes seconds over SIGTERM.
	if fabric_file_is "/proc/$pid/comm" opensm; then
		kill -KILL "$pid"
	fi
}

fabric_remove_adapters() {
	local path total

	[[ -d $FABRIC_VHCA ]] || return 0
	for path in "$FABRIC_VHCA"/vhca*; do
		[[ ! -d $path ]] || echo "${path##*/}" >"$FABRIC_VHCA/remove" || return
	done
	total=$(fabric_value "$FABRIC_VHCA/violations" total) || return
	((total == 0)) ||
		fabric_error "vhca counted violations: $(grep -v ' 0$' "$FABRIC_VHCA/violations" | xargs)"
}

fabric_has_no_connection() {
	local objects

	read -rd '' objects <"$1/objects"
	[[ $objects == *$'qp_rc 0\n'* ]]
}

# The in-tree driver leaks its queues if it is unloaded while an RC send is on its way.
fabric_quiet_intree() {
	local path options number

	for path in "$FABRIC_VHCA"/vhca*; do
		read -r options 2>/dev/null <"$path/options" || continue
		[[ $options == *intree=1* ]] || continue
		! fabric_has_no_connection "$path" || continue
		number=$((${path##*/vhca} + 1))
		ip -n "host$number" link set ib0 down 2>/dev/null || continue
		fabric_wait "host$number's connections to end" fabric_has_no_connection "$path" || return
	done
}

# Removes all that fabric_up made, if anything. Fails if vhca counted a violation, leaks included.
fabric_down() {
	local module namespace commands='' status=0

	[[ -d $FABRIC_STATE ]] || return 0
	[[ ! -d /sys/module/ib_ipoib ]] || fabric_quiet_intree || status=1
	for module in ib_ipoib_rs ib_ipoib; do
		[[ ! -d /sys/module/$module ]] || rmmod $module || status=1
	done
	fabric_stop_opensm
	fabric_remove_adapters || status=1
	fabric_stop_capture || status=1
	[[ ! -d /sys/module/ib_vhca ]] || rmmod ib_vhca || status=1
	if [[ -e $FABRIC_STATE/namespaces ]]; then
		while read -r namespace; do
			[[ ! -e /run/netns/$namespace || $commands == *" $namespace"$'\n'* ]] ||
				commands+="netns delete $namespace"$'\n'
		done <"$FABRIC_STATE/namespaces"
		ip -batch - <<<"$commands" || status=1
	fi
	rm -rf "$FABRIC_STATE"
	return $status
}

if [[ ${BASH_SOURCE[0]} == "$0" ]]; then
	case ${1-} in
	up | down | attach | opensm | counter | stop_capture) "fabric_$1" "${@:2}" ;;
	*) fabric_error "usage: $0 up HOST... | down | attach NUMBER... | opensm ADAPTER |" \
		"counter NUMBER NAME | stop_capture" ;;
	esac
fi
