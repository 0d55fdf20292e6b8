# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
#
# Swaps the two drivers, and finds a port's interface under either.

declare -A MODULES=([intree]=ib_ipoib [ours]=ib_ipoib_rs)
PATIENCE=60

# wait_until WHAT COMMAND...
wait_until() {
	local deadline=$((SECONDS + PATIENCE))
	until "${@:2}"; do
		((SECONDS < deadline)) || fail "timed out waiting for $1"
		sleep 0.2
	done
}

is_loaded() {
	[[ -d /sys/module/${MODULES[$1]} ]]
}

# Prints a driver's parameters, as modprobe takes them.
parameters_of() {
	local path value
	for path in "/sys/module/${MODULES[$1]}/parameters/"*; do
		value=$(<"$path")
		[[ -z $value || $value == '(null)' ]] || echo "${path##*/}=${value// /,}"
	done
}

# use_driver DRIVER PARAMETER...
use_driver() {
	local other=ours
	[[ $1 == intree ]] || other=intree
	! is_loaded $other || rmmod "${MODULES[$other]}" || ! is_loaded $other || fail "cannot unload ${MODULES[$other]}"
	# Once ours is installed, only --ignore-install reaches the in-tree driver.
	is_loaded "$1" || modprobe --ignore-install "${MODULES[$1]}" "${@:2}" || fail "cannot load ${MODULES[$1]}"
	# udev may rename the new interfaces, and a network manager then configure them.
	[[ ! -S /run/udev/control ]] || udevadm settle || true
}

infiniband_interfaces() {
	local path
	for path in "$NET"/*/type; do
		path=${path%/type}
		! is_infiniband "${path##*/}" || echo "${path##*/}"
	done
}

# port_of INTERFACE: prints what names its port under either driver.
port_of() {
	echo "$(realpath "$NET/$1/device"):$(<"$NET/$1/dev_port")"
}

# find_interface PORT: sets REPLY to its name.
find_interface() {
	for REPLY in $(infiniband_interfaces); do
		[[ $(port_of "$REPLY") != "$1" ]] || return 0
	done
	return 1
}
