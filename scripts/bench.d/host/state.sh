# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
#
# Saves what unloading the driver destroys, and puts it back. $state is a directory.
# shellcheck disable=SC2154

# Prints the commands of "ip -batch" that give an interface its addresses.
address_commands() {
	ip -oneline address show dev "$1" | awk -v name="$1" '/proto kernel_(ll|ra)| temporary / { next } {
		command = "address replace " $4
		for (i = 5; i <= NF; i++) {
			if ($i ~ /^(peer|brd|scope|metric|valid_lft|preferred_lft)$/) {
				sub(/sec$/, "", $(i + 1))
				command = command " " $i " " $(i + 1)
			} else if ($i ~ /^(noprefixroute|nodad)$/) {
				command = command " " $i
			} else if (index($i, name ":") == 1) {
				command = command " label " substr($i, 1, length($i) - 1)
			}
		}
		print command, "dev", name
	}'
}

# The same for its routes, but for those that come by themselves. A gateway needs the others first.
route_commands() {
	local family
	for family in 4 6; do
		ip -$family route show table all dev "$1" | awk -v name="$1" -v family=$family '
			/proto (kernel|ra)|^(local|broadcast|anycast|multicast) / { next }
			{ gsub(/ (linkdown|dead|offload|trap|rt_offload|rt_trap|expires [0-9]+sec)/, "") }
			$1 == "default" { $1 = family == 4 ? "0.0.0.0/0" : "::/0" }
			/ via / { later = later "route replace " $0 " dev " name "\n"; next }
			{ print "route replace", $0, "dev", name }
			END { printf "%s", later }'
	done
}

# save_interface NAME
save_interface() {
	local directory=$state/interfaces/$1 uppers=("$NET/$1"/upper_*)
	[[ -e $NET/$1/device && $(<"$NET/$1/iflink") == "$(<"$NET/$1/ifindex")" ]] ||
		fail "$1 is a child or a bond, which could not be put back; remove it first"
	[[ ${#uppers[@]} == 0 ]] ||
		fail "$1 is part of ${uppers[0]##*/upper_}, which could not be put back; take it out first"
	mkdir -p "$directory"
	port_of "$1" >"$directory/port"
	echo "$(<"$NET/$1/mode") $(<"$NET/$1/mtu") $(($(<"$NET/$1/flags") & 1))" >"$directory/link"
	address_commands "$1" >"$directory/addresses"
	route_commands "$1" >"$directory/routes"
}

save_state() {
	local name driver=intree
	if is_loaded ours; then
		! is_loaded intree || fail "both drivers are loaded; unload one"
		driver=ours
	fi
	is_loaded $driver || fail "no IPoIB driver is loaded as a module"
	echo $driver >"$state/driver"
	parameters_of $driver >"$state/parameters"
	for name in $(infiniband_interfaces); do
		save_interface "$name"
	done
}

# load_driver DRIVER: the host's own gets its parameters, and the other the same queue sizes.
load_driver() {
	local parameters wanted='^(send|recv)_queue_size='
	[[ $1 != "$(<"$state/driver")" ]] || wanted=.
	mapfile -t parameters < <(grep -E "$wanted" "$state/parameters")
	use_driver "$1" "${parameters[@]}"
}

# claim_name NAME: gives a saved interface's port that name again, and leaves it down and bare.
claim_name() {
	wait_until "the interface that was $1" find_interface "$(<"$state/interfaces/$1/port")"
	ip link set "$REPLY" down
	if [[ $REPLY != "$1" ]]; then
		[[ ! -e $NET/$1 ]] || ip link set "$1" down name "bench$(<"$NET/$1/ifindex")"
		ip link set "$REPLY" name "$1"
	fi
	ip address flush dev "$1"
}

# set_mode NAME MODE. By netlink, the in-tree driver can warn.
set_mode() {
	[[ $(<"$NET/$1/mode") == "$2" ]] || echo "$2" >"$NET/$1/mode"
}

has_mtu() {
	ip link set "$1" mtu "$2" && [[ $(<"$NET/$1/mtu") == "$2" ]]
}

# restore_interface NAME: goes on after an error, to put back all that it can.
restore_interface() {
	local directory=$state/interfaces/$1 mode mtu up status=0
	read -r mode mtu up <"$directory/link"
	claim_name "$1"
	set_mode "$1" "$mode" || status=1
	((!up)) || ip link set "$1" up || status=1
	ip -force -batch "$directory/addresses" || status=1
	# In datagram mode, the largest MTU is known only once the broadcast group is joined.
	(wait_until "$1 to take an MTU of $mtu" has_mtu "$1" "$mtu" 2>/dev/null) || status=1
	ip -force -batch "$directory/routes" || status=1
	return $status
}

restore_state() {
	local directory status=0
	load_driver "$(<"$state/driver")"
	for directory in "$state"/interfaces/*; do
		(restore_interface "${directory##*/}") || status=1
	done
	return $status
}
