/* SPDX-License-Identifier: GPL-2.0 */
/* bindgen's input: the headers that the kernel's own bindings leave out, and our helpers. */

#include <linux/dim.h>
#include <linux/ethtool.h>
#include <linux/if_arp.h>
#include <linux/netdevice.h>
#include <net/ip.h>
#include <net/ipv6.h>
#include <net/pkt_sched.h>
#include <net/rtnetlink.h>
#include <rdma/ib_cache.h>
#include <rdma/ib_cm.h>
#include <rdma/ib_sa.h>
#include <rdma/ib_verbs.h>

#include "../helpers/helpers.c"
#include "../trace/trace.h"

#ifdef WITH_PROVIDER
#include "provider.h"
#endif

/* Macros that bindgen cannot evaluate. Kbuild removes the prefix. */
#define RS_CONST(type, name) const type RS_CONST_##name = name

RS_CONST(u32, ETHTOOL_COALESCE_RX_MAX_FRAMES);
RS_CONST(u32, ETHTOOL_COALESCE_RX_USECS);
RS_CONST(u32, ETHTOOL_COALESCE_USE_ADAPTIVE_RX);
/* Under another name, because bindgen makes a constant of the macro on some kernels. */
const u32 RS_CONST_SKB_MAX_FRAGS = MAX_SKB_FRAGS;
RS_CONST(u64, IB_SA_MCMEMBER_REC_FLOW_LABEL);
RS_CONST(u64, IB_SA_MCMEMBER_REC_HOP_LIMIT);
RS_CONST(u64, IB_SA_MCMEMBER_REC_JOIN_STATE);
RS_CONST(u64, IB_SA_MCMEMBER_REC_MGID);
RS_CONST(u64, IB_SA_MCMEMBER_REC_MTU);
RS_CONST(u64, IB_SA_MCMEMBER_REC_MTU_SELECTOR);
RS_CONST(s64, IB_SA_MCMEMBER_REC_PKEY); /* bindgen makes no constant of a u64 with its top bit set. */
RS_CONST(u64, IB_SA_MCMEMBER_REC_PORT_GID);
RS_CONST(u64, IB_SA_MCMEMBER_REC_QKEY);
RS_CONST(u64, IB_SA_MCMEMBER_REC_RATE);
RS_CONST(u64, IB_SA_MCMEMBER_REC_RATE_SELECTOR);
RS_CONST(u64, IB_SA_MCMEMBER_REC_SL);
RS_CONST(u64, IB_SA_MCMEMBER_REC_TRAFFIC_CLASS);
RS_CONST(u64, IB_SA_PATH_REC_DGID);
RS_CONST(u64, IB_SA_PATH_REC_DLID);
RS_CONST(u64, IB_SA_PATH_REC_NUMB_PATH);
RS_CONST(u64, IB_SA_PATH_REC_PKEY);
RS_CONST(u64, IB_SA_PATH_REC_SGID);
RS_CONST(u64, IB_SA_PATH_REC_TRAFFIC_CLASS);
RS_CONST(netdev_features_t, NETIF_F_CSUM_MASK);
RS_CONST(netdev_features_t, NETIF_F_GRO_FRAGLIST);
RS_CONST(netdev_features_t, NETIF_F_GSO_GRE);
RS_CONST(netdev_features_t, NETIF_F_GSO_GRE_CSUM);
RS_CONST(netdev_features_t, NETIF_F_GSO_MASK);
RS_CONST(netdev_features_t, NETIF_F_GSO_UDP_L4);
RS_CONST(netdev_features_t, NETIF_F_GSO_UDP_TUNNEL);
RS_CONST(netdev_features_t, NETIF_F_GSO_UDP_TUNNEL_CSUM);
RS_CONST(netdev_features_t, NETIF_F_HIGHDMA);
RS_CONST(netdev_features_t, NETIF_F_HW_CSUM);
RS_CONST(netdev_features_t, NETIF_F_IP_CSUM);
RS_CONST(netdev_features_t, NETIF_F_RXCSUM);
RS_CONST(netdev_features_t, NETIF_F_RXHASH);
RS_CONST(netdev_features_t, NETIF_F_SG);
RS_CONST(netdev_features_t, NETIF_F_TSO);
RS_CONST(netdev_features_t, NETIF_F_TSO6);
RS_CONST(netdev_features_t, NETIF_F_TSO_ECN);
RS_CONST(netdev_features_t, NETIF_F_VLAN_CHALLENGED);
RS_CONST(size_t, SKB_BUILD_HEAD);
RS_CONST(int, SKB_BUILD_ROOM);
RS_CONST(u32, SKB_DROP_REASON_DEV_HDR);
RS_CONST(u32, SKB_DROP_REASON_DEV_READY);
RS_CONST(u32, SKB_DROP_REASON_FULL_RING);
RS_CONST(u32, SKB_DROP_REASON_NEIGH_CREATEFAIL);
RS_CONST(u32, SKB_DROP_REASON_NEIGH_FAILED);
RS_CONST(u32, SKB_DROP_REASON_NOMEM);
RS_CONST(u32, SKB_DROP_REASON_NO_TX_TARGET);
RS_CONST(u32, SKB_DROP_REASON_PKT_TOO_BIG);
RS_CONST(u32, SKB_DROP_REASON_QUEUE_PURGE);
RS_CONST(u32, SKB_DROP_REASON_SKB_CSUM);
RS_CONST(u32, SKB_DROP_REASON_UNHANDLED_PROTO);
