// SPDX-License-Identifier: GPL-2.0

#define CREATE_TRACE_POINTS
#include "events.h"

void rs_helper_trace_connection(const struct ipoib_rs_change *change)
{
	trace_ipoib_rs_connection(change);
}

void rs_helper_trace_path(const struct ipoib_rs_change *change)
{
	trace_ipoib_rs_path(change);
}

void rs_helper_trace_group(const struct ipoib_rs_change *change)
{
	trace_ipoib_rs_group(change);
}

void rs_helper_trace_port(const struct ipoib_rs_change *change)
{
	trace_ipoib_rs_port(change);
}
