# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
#
# Counts the receive path's page allocations and DMA mappings, with the kernel's trace events.

TRACING=/sys/kernel/tracing

# A sender's socket allocates in its system calls. This is all else that a driver can run in:
# hard and soft interrupts, workers, and NAPI's threads.
OUTSIDE_SYSTEM_CALLS='common_flags & 0x18 || comm ~ "kworker*" || comm ~ "napi*"'
# All that a device may write to, but for the IB core's buffers for management datagrams.
FOR_RECEIVING='dir != 1 && size != 296'

# count_event EVENT VALUE FILTER
count_event() {
	echo "hist:keys=common_cpu:vals=$2 if $3" >>"$TRACING/events/$1/trigger"
}

start_tracing() {
	[[ -d $TRACING/events ]] || mount -t tracefs tracefs $TRACING
	[[ ! -d $TRACING/events/bench ]] || return 0
	# Page pools of order 0 use the bulk allocator, which has no event of its own.
	# shellcheck disable=SC2016
	echo 'r:bench/bulk alloc_pages_bulk_noprof pages=$retval:u64' >>$TRACING/kprobe_events
	count_event bench/bulk pages "$OUTSIDE_SYSTEM_CALLS"
	count_event kmem/mm_page_alloc hitcount "$OUTSIDE_SYSTEM_CALLS"
	count_event dma/dma_map_phys hitcount "$FOR_RECEIVING"
	count_event dma/dma_map_sg hitcount 'dir != 1'
}

allocation_counters() {
	port_counters
	awk '/^\{/ { sum[FILENAME ~ /dma_map/] += $NF }
		END { printf "allocations %d\nmappings %d\n", sum[0], sum[1] }' \
		$TRACING/events/{bench/bulk,kmem/mm_page_alloc,dma/dma_map_phys,dma/dma_map_sg}/hist
}

# measure_allocations DRIVER
measure_allocations() {
	local case
	start_tracing
	# A new interface spends its first seconds joining groups.
	sleep 5
	for case in udp64 udp1400 udp60000 tcp burst; do
		record_load allocation_counters "192.0.2.2 ${LOADS[$case]}" kind=allocations "link=$1" "case=$case"
	done
}
