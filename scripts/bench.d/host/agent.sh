# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
#
# Runs as root on a real host, after the other files of this directory. Takes a command a line, and
# ends each answer with "@@ STATUS". It restores the host itself, however the connection ends.

export LC_ALL=C PATH=$PATH:/usr/sbin:/sbin
shopt -s nullglob inherit_errexit

# A connection can die without a word.
SILENCE=300

# The interface that is measured.
chosen() {
	cat "$state/chosen"
}

first_address() {
	ip -oneline address show dev "$1" scope global | awk '!found++ { sub("/.*", "", $4); print $4 }'
}

# choose_interface [NAME]: by default, the only one that has an address.
choose_interface() {
	local name names=()
	for name in $(infiniband_interfaces); do
		[[ $name != "${1:-$name}" || -z $(first_address "$name") ]] || names+=("$name")
	done
	[[ ${#names[@]} != 0 ]] || fail "no IPoIB interface${1:+ named $1} has an IP address"
	[[ ${#names[@]} == 1 ]] || fail "choose one of ${names[*]} with --interface"
	echo "${names[0]}" >"$state/chosen"
}

# do_prepare [INTERFACE]: refuses what it must, and changes nothing.
do_prepare() {
	local name
	for name in ip awk ping iperf3 modprobe modinfo rmmod; do
		type -P $name >/dev/null || fail "$name is not installed"
	done
	check_connection
	for name in "${MODULES[@]}"; do
		modinfo -n "$name" &>/dev/null || fail "modprobe cannot find $name; see Documentation/install.md"
	done
	save_state
	choose_interface "$@"
}

do_describe() {
	local name adapter
	name=$(chosen)
	for adapter in /sys/class/infiniband/*; do
		[[ $adapter/device -ef $NET/$name/device ]] || continue
		echo "adapter=$(cat <(echo "${adapter##*/}") "$adapter"/{hca_type,board_id} 2>/dev/null | xargs)"
		echo "firmware=$(<"$adapter/fw_ver")"
		echo "rate=$(<"$adapter/ports/$(($(<"$NET/$name/dev_port") + 1))/rate")"
	done
	echo "kernel=$(uname -r)"
	echo "processor=$(nproc) x$(awk -F : '/^model name/ { print $2; exit }' /proc/cpuinfo)"
	echo "queues=$(grep _queue_size "$state/parameters" | xargs)"
	echo "interface=$name"
	echo "address=$(first_address "$name")"
}

server_has_ended() {
	! grep -qsa -e --one-off "/proc/$(<"$state/server")/cmdline"
}

end_server() {
	[[ -s $state/server ]] || return 0
	server_has_ended || kill "$(<"$state/server")" || true
	wait_until "iperf3 to end" server_has_ended
	rm "$state/server"
}

# The in-tree driver is not safely unloaded under traffic, so both hosts do this first.
do_quiet() {
	local name
	: >"$state/changed"
	end_server
	for name in $(infiniband_interfaces); do
		ip link set "$name" down
	done
}

# do_load DRIVER: says whether the address has the flag of connected mode.
do_load() {
	local name
	name=$(chosen)
	load_driver "$1"
	claim_name "$name"
	echo "connects=$((0x$(cut -c -2 "$NET/$name/address") >> 7))"
}

has_carrier() {
	[[ $(<"$NET/$1/operstate") == up ]]
}

# do_start MODE
do_start() {
	local name
	name=$(chosen)
	set_mode "$name" "$1"
	ip link set "$name" up
	ip -batch "$state/interfaces/$name/addresses"
	wait_until "a carrier on $name" has_carrier "$name"
	ip -force -batch "$state/interfaces/$name/routes"
	echo "mtu=$(<"$NET/$name/mtu")"
}

# It fails at once while a new IPv6 address is tentative.
answers() {
	ping -q -c 2 -i 0.2 -w 5 "$1" &>/dev/null
}

# do_reach ADDRESS
do_reach() {
	[[ $(ip route get "$1" | devices_in) == "$(chosen)" ]] || fail "the route to $1 is not through $(chosen)"
	wait_until "$1 to answer" answers "$1"
}

is_listening() {
	[[ -d /proc/$(<"$state/server") ]] || fail "$(<"$state/server.log")"
	grep -q 'Server listening' "$state/server.log"
}

# do_listen ADDRESS PORT: serves one test.
do_listen() {
	end_server
	: >"$state/server.log"
	iperf3 --server --one-off --forceflush --interval 0 --bind "$1" --port "$2" &>"$state/server.log" &
	echo $! >"$state/server"
	wait_until "iperf3 to listen" is_listening
}

# do_stream ADDRESS PORT SECONDS FLOWS
do_stream() {
	timeout $(($3 + PATIENCE)) iperf3 --client "$1" --port "$2" --time "$3" --parallel "$4" --interval 0 --json
}

# do_ping ADDRESS SECONDS BYTES: each request follows the last one's answer.
do_ping() {
	ping -q -n -f -w "$2" -s "$3" "$1"
}

# Prints the microseconds that all CPUs have been busy.
do_busy() {
	awk -v hz="$(getconf CLK_TCK)" '$1 == "cpu" { printf "%.0f\n", ($2 + $3 + $4 + $7 + $8) * 1e6 / hz }' /proc/stat
}

do_restore() {
	[[ -e $state/changed ]] || return 0
	(do_quiet) || true
	restore_state || fail "could not put everything back; what the host had is in $state"
	rm "$state/changed"
}

# Nobody may be listening, so nothing is written to the connection.
leave() {
	trap '' HUP INT TERM
	if (do_restore) &>"$state/restore.log"; then
		rm -rf "$state"
	fi
}

state=$(mktemp -d -t ipoib-bench.XXXXXX) || exit
trap leave EXIT
trap exit HUP INT TERM
trap '' PIPE
echo $'\n@@ 0'
while read -r -t $SILENCE -a words; do
	(set -eu; "do_${words[0]}" "${words[@]:1}") </dev/null &>"$state/answer"
	status=$?
	printf '%s\n@@ %s\n' "$(<"$state/answer")" $status || exit
done
