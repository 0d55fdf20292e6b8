/* SPDX-License-Identifier: GPL-2.0 */

#undef TRACE_SYSTEM
#define TRACE_SYSTEM ipoib_rs

#if !defined(IPOIB_RS_EVENTS_H) || defined(TRACE_HEADER_MULTI_READ)
#define IPOIB_RS_EVENTS_H

#include <linux/tracepoint.h>

#include "trace.h"

#define IPOIB_RS_PRINTK(format, ...)							\
	TP_printk("%s-%u-%s " format " event=%s cause=%s", __entry->adapter, __entry->port,	\
		  __entry->name, __VA_ARGS__, __get_str(event), __get_str(cause))

#define IPOIB_RS_ASSIGN(text) \
	snprintf(__get_str(text), change->text##_len + 1, "%.*s", (int)change->text##_len, change->text)

DECLARE_EVENT_CLASS(ipoib_rs_class,
	TP_PROTO(const struct ipoib_rs_change *change),
	TP_ARGS(change),
	TP_STRUCT__entry(
		__array(char, adapter, IB_DEVICE_NAME_MAX)
		__array(char, name, IFNAMSIZ)
		__array(u8, gid, 16)
		__field(int, ifindex)
		__field(u32, port)
		__field(u32, qpn)
		__field(u32, lid)
		__field(int, lane)
		__dynamic_array(char, event, change->event_len + 1)
		__dynamic_array(char, cause, change->cause_len + 1)
	),
	TP_fast_assign(
		strscpy_pad(__entry->adapter, change->adapter->name, sizeof(__entry->adapter));
		strscpy_pad(__entry->name, change->dev->name, sizeof(__entry->name));
		memcpy(__entry->gid, change->gid, sizeof(__entry->gid));
		__entry->ifindex = READ_ONCE(change->dev->ifindex);
		__entry->port = change->port;
		__entry->qpn = change->qpn;
		__entry->lid = change->lid;
		__entry->lane = change->lane;
		IPOIB_RS_ASSIGN(event);
		IPOIB_RS_ASSIGN(cause);
	),
	IPOIB_RS_PRINTK("gid=%pI6c qpn=0x%06x lane=%d", __entry->gid, __entry->qpn, __entry->lane)
);

DEFINE_EVENT(ipoib_rs_class, ipoib_rs_connection,
	TP_PROTO(const struct ipoib_rs_change *change),
	TP_ARGS(change)
);

DEFINE_EVENT_PRINT(ipoib_rs_class, ipoib_rs_path,
	TP_PROTO(const struct ipoib_rs_change *change),
	TP_ARGS(change),
	IPOIB_RS_PRINTK("gid=%pI6c qpn=0x%06x lid=0x%04x", __entry->gid, __entry->qpn, __entry->lid)
);

DEFINE_EVENT_PRINT(ipoib_rs_class, ipoib_rs_group,
	TP_PROTO(const struct ipoib_rs_change *change),
	TP_ARGS(change),
	IPOIB_RS_PRINTK("gid=%pI6c lid=0x%04x", __entry->gid, __entry->lid)
);

DEFINE_EVENT_PRINT(ipoib_rs_class, ipoib_rs_port,
	TP_PROTO(const struct ipoib_rs_change *change),
	TP_ARGS(change),
	IPOIB_RS_PRINTK("gid=%pI6c lid=0x%04x", __entry->gid, __entry->lid)
);

#endif

#undef TRACE_INCLUDE_PATH
#define TRACE_INCLUDE_PATH .
#define TRACE_INCLUDE_FILE events
#include <trace/define_trace.h>
