#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# Builds and removes a simulated fabric. Source it, or run it as a command:
#
#   fabric_up HOST...             fabric.sh up ours ours:dma=virtual,ports=2 intree
#   fabric_counter NUMBER NAME    fabric.sh counter 1 rc_tx_packets
#   fabric_down                   fabric.sh down
#
# A HOST is a driver, with its adapter's options after a colon. The drivers are "ours", "intree", and on
# mlx5 "enhanced", which is the in-tree driver in enhanced mode. Host N is the namespace hostN. Its ib0
# is port 1 of the Nth adapter, such as vhca<N-1>, with 192.0.2.N/24 and 2001:db8::N/64. opensm runs on host 1's.
#
#   FABRIC_HCA             vhca (default), mlx4 or mlx5; the lab sets it from --hca
#   FABRIC_PARAMS          parameters for ib_ipoib_rs
#   FABRIC_INTREE_PARAMS   parameters for ib_ipoib
#   FABRIC_ADAPTERS        options for every adapter, such as csum=1
#   FABRIC_MODE            connected (default) or datagram
#   FABRIC_LINK            up (default), or down to leave that last step to the caller
#   FABRIC_PARTITIONS      the text of opensm's partitions.conf
#   FABRIC_CAPTURE         a file to which the fabric's packets are added, as pcapng
#   FABRIC_TIMEOUT         seconds to wait for each step (default 120)
#
# Starting a program is slow under emulation, so builtins do the work where they can.

FABRIC_STATE=/run/fabric

if [[ ${FABRIC_HCA:-vhca} == vhca ]]; then
	# shellcheck source=fabric_vhca.sh
	source "${BASH_SOURCE[0]%fabric.sh}./fabric_vhca.sh"
else
	# shellcheck source=fabric_connectx.sh
	source "${BASH_SOURCE[0]%fabric.sh}./fabric_connectx.sh"
fi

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

# fabric_value FILE NAME: prints one count from one of the simulator's files of "name value" lines.
fabric_value() {
	local name value

	fabric_read "$1" || return
	while read -r name value; do
		if [[ $name == "$2" ]]; then
			echo "$value"
			return
		fi
	done <<<"$REPLY"
	fabric_error "$1 has no count named '$2'"
}

fabric_counter() {
	[[ $# == 2 && $1 =~ ^[1-9][0-9]*$ ]] || fabric_error "usage: counter HOST-NUMBER NAME" || return
	fabric_adapter $(($1 - 1))
	fabric_value "$REPLY/port1/counters" "$2"
}

fabric_check_violations() {
	fabric_read violations || return
	[[ $REPLY == $'total 0\n'* ]] ||
		fabric_error "the adapters counted violations: $(grep -v ' 0$' <<<"$REPLY" | xargs)"
}

fabric_check_arguments() {
	local host module

	(($# >= 1 && $# <= 254)) || fabric_error "a fabric has 1 to 254 hosts, not $#" || return
	for host; do
		[[ $host =~ ^(ours|intree|enhanced)(:|$) ]] ||
			fabric_error "'$host' is none of ours, intree and enhanced, with or without :OPTIONS" || return
	done
	[[ ${FABRIC_MODE:-connected} =~ ^(connected|datagram)$ ]] ||
		fabric_error "FABRIC_MODE is connected or datagram, not '$FABRIC_MODE'" || return
	[[ -d $FABRIC_STATE ]] && return
	for module in ib_ipoib ib_ipoib_rs; do
		[[ ! -d /sys/module/$module ]] ||
			fabric_error "$module is loaded and may be in use; unload it first" || return
	done
}

# fabric_opensm ADAPTER [OPTION...]: starts the subnet manager that fabric_down will end.
fabric_opensm() {
	local guid

	read -r guid <"/sys/class/infiniband/$1/ports/1/gids/0" || return
	guid=${guid//:/}
	printf '%s\n' "partition_config_file $FABRIC_STATE/partitions.conf" "sa_db_dump TRUE" \
		>"$FABRIC_STATE/opensm.conf" || return
	# The subshell keeps opensm out of the caller's jobs, where a bare "wait" would hang on it.
	(
		OSM_TMP_DIR=$FABRIC_STATE OSM_CACHE_DIR=$FABRIC_STATE \
			opensm -F "$FABRIC_STATE/opensm.conf" -g "0x${guid:16}" -f "$FABRIC_STATE/opensm.log" -d2 "${@:2}" \
			</dev/null >"$FABRIC_STATE/opensm.out" 2>&1 &
		echo $! >"$FABRIC_STATE/opensm.pid"
	)
}

fabric_load_drivers() {
	local host index=0 hcas='' intree='' ours_params intree_params

	read -ra ours_params <<<"${FABRIC_PARAMS-}"
	read -ra intree_params <<<"${FABRIC_INTREE_PARAMS-}"
	for host; do
		fabric_adapter $((index++))
		if [[ $host == ours* ]]; then
			hcas+=${hcas:+,}$REPLY
			: >"$FABRIC_STATE/$REPLY.ours"
		else
			intree=yes
		fi
	done
	if [[ $intree ]]; then
		modprobe ib_ipoib "${intree_params[@]}" || return
		# On mlx4 its spare interfaces have SRQs, which the tests must not take for ours.
		for host in ${hcas//,/ }; do
			[[ $host == mlx4* ]] || continue
			fabric_read "$host/objects" && grep ^srq <<<"$REPLY" >"$FABRIC_STATE/$host.ours" || return
		done
		ours_params+=("hcas=$hcas")
	fi
	[[ -z $hcas ]] || modprobe ib_ipoib_rs "${ours_params[@]}"
}

# fabric_interface ADAPTER PORT: sets REPLY to the name of its interface in this namespace.
fabric_interface() {
	local path

	for path in "/sys/class/infiniband/$1/device/net/"*; do
		REPLY=${path##*/}
		# Nothing keeps the in-tree driver off a real card. Its spare interface stays down.
		[[ -e $path/link_state_reason || ! -e $FABRIC_STATE/$1.ours ]] || continue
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
	# In enhanced mode the address lacks the RC flag, and there is no connected mode.
	if [[ $(</sys/class/net/ib0/address) != 00:* ]]; then
		echo "${FABRIC_MODE:-connected}" >/sys/class/net/ib0/mode || return
	fi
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
		[[ $host == *:* ]] || { fabric_adapter $((host - 1)) && host+=:$REPLY:1; }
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
	[[ -z ${FABRIC_PARTITIONS-} ]] || echo "$FABRIC_PARTITIONS" >"$FABRIC_STATE/partitions.conf"
	for ((number = 1; number <= $#; number++)); do
		numbers+=("$number")
	done
	compgen -G '/sys/kernel/debug/*' >/dev/null || mount -t debugfs none /sys/kernel/debug || return
	fabric_add_adapters "$@" && fabric_adapter 0 && fabric_opensm "$REPLY" && fabric_load_drivers "$@" &&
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

fabric_has_no_connection() {
	fabric_read "$1/objects" && [[ $REPLY == *$'qp_rc 0\n'* ]]
}

# The in-tree driver leaks its queues if it is unloaded while an RC send is on its way.
fabric_quiet_intree() {
	local number adapter

	while read -r number adapter; do
		[[ -n $adapter ]] || continue
		! fabric_has_no_connection "$adapter" || continue
		ip -n "host$number" link set ib0 down 2>/dev/null || continue
		fabric_wait "host$number's connections to end" fabric_has_no_connection "$adapter" || return
	done <<<"$(fabric_intree_hosts)"
}

# Removes all that fabric_up made, if anything. Fails if an adapter counted a violation, leaks included.
fabric_down() {
	local module namespace commands='' status=0

	[[ -d $FABRIC_STATE ]] || return 0
	[[ ! -d /sys/module/ib_ipoib ]] || fabric_quiet_intree || status=1
	for module in ib_ipoib_rs ib_ipoib; do
		[[ ! -d /sys/module/$module ]] || rmmod $module || status=1
	done
	fabric_stop_opensm
	fabric_remove_adapters || status=1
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
