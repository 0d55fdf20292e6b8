// SPDX-License-Identifier: GPL-2.0
/*
 * The parts of Linux 7.3's C API that we use and that another kernel may lack.
 *
 * Each PROBE(NAME, ...) starts a line, and holds an expression that compiles on Linux 7.3. Where it
 * does not compile, ./probe defines LACKS_<NAME>, for C and for lib.rs.
 */

#include "includes.h"

#define PROBE(name, ...) PROBE_UNLESS(__is_defined(LACKS_##name), name, __VA_ARGS__)
#define PROBE_UNLESS(lacks, ...) __PASTE(PROBE_, lacks)(__VA_ARGS__)
#define PROBE_0(name, ...) void probe_##name(void) { (void)sizeof((__VA_ARGS__, 0)); }
#define PROBE_1(name, ...)

#define ANY(type) ((struct type *)1)

/* Network devices */
PROBE(NDO_WORK, ANY(net_device_ops)->ndo_work, netdev_work_sched(NULL, 1))
PROBE(NETDEV_PRIV, ANY(net_device)->priv)
PROBE(DEV_NET_RCU, dev_net_rcu(NULL))
PROBE(STAT_OPS, ANY(net_device)->stat_ops)
PROBE(STAT_QUEUE_SUM, netdev_stat_queue_sum(NULL, 0, 0, NULL, 0, 0, NULL))
PROBE(NEWLINK_PARAMS, ANY(rtnl_newlink_params)->tb)
PROBE(GRO_NODE, ANY(napi_struct)->gro.bitmask)
PROBE(NAPI_FLUSH_TIMEOUT, ANY(napi_struct)->gro_flush_timeout)
PROBE(NAPI_CONFIG, netif_napi_add_config(NULL, NULL, NULL, 0))
PROBE(QUEUE_SET_NAPI, netif_queue_set_napi(NULL, 0, NETDEV_QUEUE_TYPE_RX, NULL))
PROBE(NET_DIM_BY_POINTER, net_dim(NULL, ANY(dim_sample)))

/* Packets and their pages */
PROBE(KFREE_SKB_ANY_REASON, dev_kfree_skb_any_reason(ANY(sk_buff), SKB_DROP_REASON_NOMEM))
PROBE(DROP_QUEUE_PURGE, SKB_DROP_REASON_QUEUE_PURGE)
PROBE(DROP_NO_TX_TARGET, SKB_DROP_REASON_NO_TX_TARGET)
PROBE(SKB_FRAG_LEN, ((skb_frag_t *)1)->len)
PROBE(SK_IS_UDP, sk_is_udp(NULL))
PROBE(UDP_LOOKUP_WITHOUT_TABLE, __udp4_lib_lookup(NULL, 0, 0, 0, 0, 0, 0, NULL))
PROBE(NETNS_UDP_TABLE, ANY(net)->ipv4.udp_table)
PROBE(PAGE_POOL_NETDEV, ANY(page_pool_params)->netdev)
PROBE(PAGE_POOL_DMA_MAPPED, ANY(page_pool)->dma_mapped)

/* RDMA */
PROBE(RDMA_DEV_NET, rdma_dev_net(NULL))
PROBE(PORT_SPEED_INFO, ib_port_attr_to_speed_info(NULL, NULL))
PROBE(REGISTERED_EVENT_HANDLER, ANY(ib_qp)->registered_event_handler)
PROBE(ALLOC_DEVICE_IN_NET, _ib_alloc_device(0, &init_net))
PROBE(DMAH, ANY(ib_device_ops)->reg_user_mr(NULL, 0, 0, 0, 0, NULL, NULL))
PROBE(PRE_DESTROY_CQ, ANY(ib_device_ops)->pre_destroy_cq)

/* The rest */
PROBE(DEBUGFS_CHANGE_NAME, debugfs_change_name(NULL, "%s", ""))
PROBE(SET_DMA_COHERENT, dev_set_dma_coherent(NULL))
PROBE(HRTIMER_SETUP, hrtimer_setup(NULL, NULL, CLOCK_MONOTONIC, HRTIMER_MODE_REL))
PROBE(ORDERED_ADD_NEGATIVE, atomic_add_negative_relaxed(0, NULL))
