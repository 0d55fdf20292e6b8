// SPDX-License-Identifier: GPL-2.0
/* The helpers whose bodies depend on the kernel. ../helpers/helpers.c includes this. */

#include "netdev_work.c"
#include "page_pool.c"

#ifdef PRIVATE_RUNTIME
#include "runtime/log.h"
#endif

/* @arguments is a core::fmt::Arguments. */
void rs_helper_netdev_log(const struct net_device *dev, const char *level, const void *arguments)
{
#ifdef PRIVATE_RUNTIME
	WITH_TEXT(text, arguments, netdev_printk(level, dev, "%s", text));
#else
	netdev_printk(level, dev, "%pA", arguments);
#endif
}

/* The last arguments of __udp4_lib_lookup() and __udp6_lib_lookup(). */
#if !defined(LACKS_UDP_LOOKUP_WITHOUT_TABLE)
#define RS_UDP_LOOKUP_REST(net) NULL
#elif !defined(LACKS_NETNS_UDP_TABLE)
#define RS_UDP_LOOKUP_REST(net) (net)->ipv4.udp_table, NULL
#else
#define RS_UDP_LOOKUP_REST(net) &udp_table, NULL
#endif

#ifdef LACKS_STAT_OPS
struct netdev_queue_stats_rx {
	u64 bytes;
	u64 packets;
};

struct netdev_queue_stats_tx {
	u64 bytes;
	u64 packets;
};

struct netdev_stat_ops {
	void (*get_queue_stats_rx)(struct net_device *dev, int index, struct netdev_queue_stats_rx *rx);
	void (*get_queue_stats_tx)(struct net_device *dev, int index, struct netdev_queue_stats_tx *tx);
	void (*get_base_stats)(struct net_device *dev, struct netdev_queue_stats_rx *rx,
			       struct netdev_queue_stats_tx *tx);
};
#endif

void rs_helper_netdev_set_stat_ops(struct net_device *dev, const struct netdev_stat_ops *ops)
{
#ifndef LACKS_STAT_OPS
	dev->stat_ops = ops;
#endif
}

#ifdef LACKS_STAT_QUEUE_SUM
/* It sums only the counters that we have. */
void rs_helper_netdev_stat_queue_sum(struct net_device *dev, int rx_start, int rx_end,
				     struct netdev_queue_stats_rx *rx_sum, int tx_start, int tx_end,
				     struct netdev_queue_stats_tx *tx_sum)
{
#ifndef LACKS_STAT_OPS
	struct netdev_queue_stats_rx rx = {};
	struct netdev_queue_stats_tx tx = {};

	for (; rx_start < rx_end; rx_start++) {
		dev->stat_ops->get_queue_stats_rx(dev, rx_start, &rx);
		rx_sum->packets += rx.packets;
		rx_sum->bytes += rx.bytes;
	}
	for (; tx_start < tx_end; tx_start++) {
		dev->stat_ops->get_queue_stats_tx(dev, tx_start, &tx);
		tx_sum->packets += tx.packets;
		tx_sum->bytes += tx.bytes;
	}
#endif
}
#endif

#ifdef LACKS_KFREE_SKB_ANY_REASON
void rs_helper_dev_kfree_skb_any_reason(struct sk_buff *skb, enum skb_drop_reason reason)
{
	if (in_hardirq() || irqs_disabled())
		dev_kfree_skb_irq(skb);
	else
		kfree_skb_reason(skb, reason);
}
#endif

#ifdef LACKS_PORT_SPEED_INFO
struct ib_port_speed_info {
	int rate; /* In 100 Mb/s. */
};

int rs_helper_ib_port_attr_to_speed_info(struct ib_port_attr *attr, struct ib_port_speed_info *info)
{
	/* By the bit of enum ib_port_speed: SDR, DDR, QDR, FDR10, FDR, EDR, HDR, NDR, XDR. */
	static const int lane[] = { 25, 50, 100, 100, 140, 250, 500, 1000, 2000 };
	unsigned int bit = is_power_of_2(attr->active_speed) ? ilog2(attr->active_speed) : 0;

	info->rate = lane[bit < ARRAY_SIZE(lane) ? bit : 0] * ib_width_enum_to_int(attr->active_width);
	return info->rate < 0 ? -EINVAL : 0;
}
#endif

/* The core and the providers look for a handler at each event. */
void rs_helper_ib_qp_clear_event_handler(struct ib_qp *qp)
{
#ifdef LACKS_REGISTERED_EVENT_HANDLER
	WRITE_ONCE(qp->event_handler, NULL);
#else
	WRITE_ONCE(qp->registered_event_handler, NULL);
#endif
}

#ifdef LACKS_HRTIMER_SETUP
void rs_helper_hrtimer_setup(struct hrtimer *timer, enum hrtimer_restart (*function)(struct hrtimer *),
			     clockid_t clock, enum hrtimer_mode mode)
{
	hrtimer_init(timer, clock, mode);
	timer->function = function;
}
#endif
