# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
#
# Runs load.c from host1 to host2, and counts what happens in its rounds.

PORT_COUNTERS='[ru][cd]_[rt]x_packets|(send|recv)_doorbells|send_completions|interrupts'

# How many units of the result a round is; then the protocol, bytes, and repeats in a round.
declare -A LOADS=(
	[udp64]="512 udp 64 512"
	[udp1400]="512 udp 1400 512"
	[udp60000]="256 udp 60000 256"
	[tcp]="16384 tcp 131072 128"
	[burst]="2048 burst 1000 64"
)

# Prints "NAME VALUE" lines for both ports. veth has none.
port_counters() {
	local index
	[[ -d $FABRIC_STATE ]] || return 0
	for index in 0 1; do
		fabric_adapter $index
		fabric_read "$REPLY/port1/counters"
		grep -E "^($PORT_COUNTERS) " <<<"$REPLY"
	done
}

# run_load READER ADDRESS UNITS LOAD_ARGUMENT...
#
# Prints the fields of a record: the rounds, and by how much READER's counts grew in them.
run_load() {
	local before after rounds name value load
	local -A counts=()
	coproc /build/bench/load "/run/netns/${ENDS[0]}" "/run/netns/${ENDS[1]}" "$2" "${@:4}"
	load=$!
	read -r <&"${COPROC[0]}"
	before=$($1)
	echo >&"${COPROC[1]}"
	read -r rounds <&"${COPROC[0]}"
	after=$($1)
	echo >&"${COPROC[1]}"
	wait $load

	while read -r name value; do
		[[ -z $name ]] || counts[$name]=$((${counts[$name]:-0} + value))
	done <<<"$after"$'\n'"${before// / -}"
	printf '%s\n' "units=$3" "rounds=[$rounds]"
	for name in "${!counts[@]}"; do
		echo "$name=${counts[$name]}"
	done
}

# record_load READER "ADDRESS UNITS LOAD_ARGUMENT..." FIELD...
record_load() {
	local arguments output fields
	read -ra arguments <<<"$2"
	output=$(run_load "$1" "${arguments[@]}")
	mapfile -t fields <<<"$output"
	record "${@:3}" "${fields[@]}"
}

# has_case LINK CASE: the links on the model have fewer, for the time that they take.
has_case() {
	case $1 in
	*-forwarded | *-vxlan | *-2044) [[ $2 == tcp ]] ;;
	mlx?-*) [[ $2 == @(udp64|udp1400|tcp) ]] ;;
	esac
}

# measure_instructions LINK CASE...
measure_instructions() {
	local case
	for case in "${@:2}"; do
		has_case "$1" "$case" || continue
		record_load port_counters "${ENDS[2]} ${LOADS[$case]}" kind=instructions "link=$1" "case=$case"
	done
}
