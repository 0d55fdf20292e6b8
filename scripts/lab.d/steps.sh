# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
#
# Messages, and set-up steps that are done once for each cache. Used on the
# host and in the root; the caller sets CACHE.

# As for env(1) and timeout(1): the lab failed, and not what it was to run.
LAB_FAILED=125

say() {
	echo "lab: $*" >&2
}

die() {
	say "$@"
	exit "$LAB_FAILED"
}

digest() {
	sha256sum | cut -c1-16
}

is_done() {
	[[ -f $CACHE/stamps/$1 && $(<"$CACHE/stamps/$1") == "$2" ]]
}

# Copies its input to a log, and shows a line of it now and then.
log_with_progress() {
	local log=$1 line start=$SECONDS shown=$SECONDS
	while IFS= read -r line || [[ -n $line ]]; do
		printf '%s\n' "$line"
		if ((SECONDS - shown >= 20)); then
			shown=$SECONDS
			say "  $((shown - start)) s: ${line:0:90}"
		fi
	done >"$log"
}

# step NAME KEY DESCRIPTION COMMAND...
#
# Runs COMMAND unless step NAME last finished with this KEY. The stamp is absent
# while COMMAND runs, so COMMAND must cope with what an interrupted run left.
# Its children inherit the lock: an orphan keeps the next attempt waiting.
step() {
	local name=$1 key=$2 description=$3 lock status start
	local stamp=$CACHE/stamps/$name log=$CACHE/logs/$name.log
	shift 3
	is_done "$name" "$key" && return

	exec {lock}>"$CACHE/locks/$name"
	if ! flock --nonblock "$lock"; then
		say "waiting for another run that is $description"
		flock "$lock"
	fi
	if ! is_done "$name" "$key"; then
		say "$description"
		start=$SECONDS
		rm -f "$stamp"
		# Not in a condition, where bash would ignore the subshell's -e.
		set +e
		(set -e; "$@") </dev/null 2>&1 | log_with_progress "$log"
		status=$?
		set -e
		if ((status != 0)); then
			tail -n 25 "$log" >&2
			if grep -q 'Failed to fetch' "$log"; then
				say "Debian's archive is out of reach: check the network and the proxy," \
					"or name a mirror for a new cache in IPOIB_LAB_MIRROR"
			fi
			die "failed while $description; the log is ${HOST_CACHE:-$CACHE}/logs/$name.log"
		fi
		echo "$key" >"$stamp.new"
		mv "$stamp.new" "$stamp"
		say "  done in $((SECONDS - start)) s"
	fi
	exec {lock}>&-
}

# need_space GIB
need_space() {
	local free
	free=$(df --output=avail --block-size=1G "$CACHE" | tail -n 1)
	((free >= $1)) ||
		die "this step needs $1 GiB free in ${HOST_CACHE:-$CACHE}; set IPOIB_LAB_CACHE to use another place"
}

# fresh_directory DIR
fresh_directory() {
	rm -rf --one-file-system "$1"
	mkdir -p "$1"
}
