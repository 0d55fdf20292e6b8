/* SPDX-License-Identifier: GPL-2.0 */
/* bindgen's input: the headers that the kernel's own bindings leave out, and our helpers. */

#include <linux/ethtool.h>
#include <linux/if_arp.h>
#include <linux/netdevice.h>
#include <net/ip.h>
#include <net/ipv6.h>
#include <net/page_pool/helpers.h>
#include <net/rtnetlink.h>
#include <rdma/ib_cache.h>
#include <rdma/ib_cm.h>
#include <rdma/ib_sa.h>
#include <rdma/ib_verbs.h>

#include "provider.h"
#include "../helpers/helpers.c"

/* Macros that bindgen cannot evaluate. Kbuild removes the prefix. */
#define RS_CONST(type, name) const type RS_CONST_##name = name

RS_CONST(netdev_features_t, NETIF_F_HIGHDMA);
RS_CONST(netdev_features_t, NETIF_F_SG);
RS_CONST(netdev_features_t, NETIF_F_VLAN_CHALLENGED);
RS_CONST(unsigned int, PP_FLAG_DMA_MAP);
RS_CONST(unsigned int, PP_FLAG_DMA_SYNC_DEV);
