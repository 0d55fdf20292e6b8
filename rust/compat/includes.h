/* SPDX-License-Identifier: GPL-2.0 */
/* The headers that the probes and compat.h need, wherever the target kernel has them. */

#include <linux/debugfs.h>
#include <linux/dim.h>
#include <linux/hrtimer.h>
#include <linux/netdevice.h>
#include <linux/rtnetlink.h>
#include <net/rtnetlink.h>
#include <net/sock.h>
#include <net/udp.h>
#include <rdma/ib_verbs.h>

/* Older kernels have what these declare in <linux/netdevice.h> and <linux/skbuff.h>, or not at all. */
#if __has_include(<net/gso.h>)
#include <net/gso.h>
#endif
#if __has_include(<net/netdev_queues.h>)
#include <net/netdev_queues.h>
#endif

#if __has_include(<net/page_pool/helpers.h>)
#include <net/page_pool/helpers.h>
#else
#include <net/page_pool.h>
#endif
