/* SPDX-License-Identifier: GPL-2.0 */
/* What Rust passes to the tracepoints. */

#ifndef IPOIB_RS_TRACE_H
#define IPOIB_RS_TRACE_H

#include <linux/netdevice.h>
#include <rdma/ib_verbs.h>

struct ipoib_rs_change {
	const struct ib_device *adapter;
	const struct net_device *dev;
	const u8 *gid;
	/* The event and cause strings are not NUL-terminated. */
	const char *event;
	const char *cause;
	size_t event_len;
	size_t cause_len;
	u32 port;
	u32 qpn;
	u32 lid;
	int lane;
};

void rs_helper_trace_connection(const struct ipoib_rs_change *change);
void rs_helper_trace_path(const struct ipoib_rs_change *change);
void rs_helper_trace_group(const struct ipoib_rs_change *change);
void rs_helper_trace_port(const struct ipoib_rs_change *change);

#endif
