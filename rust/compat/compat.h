/* SPDX-License-Identifier: GPL-2.0 */
/*
 * Gives our C the names of Linux 7.3 on a kernel that lacks them. Kbuild includes this first in
 * every file. What Rust calls is in helpers.c.
 */

#include "includes.h"

#ifdef LACKS_DEV_NET_RCU
#define dev_net_rcu dev_net
#endif

#ifdef LACKS_NEWLINK_PARAMS
struct rtnl_newlink_params {
	struct net *link_net;
	struct nlattr **tb;
	struct nlattr **data;
};

#define rtnl_newlink_link_net(params) ((params)->link_net)
#endif

#ifdef LACKS_NAPI_CONFIG
#define netif_napi_add_config(dev, napi, poll, index) netif_napi_add(dev, napi, poll)
#endif

#ifdef LACKS_QUEUE_SET_NAPI
#define netif_queue_set_napi(dev, index, type, napi) ((void)0)
#endif

#ifdef LACKS_NET_DIM_BY_POINTER
#define net_dim(dim, sample) net_dim(dim, *(sample))
#endif

#ifdef LACKS_DROP_QUEUE_PURGE
#define SKB_DROP_REASON_QUEUE_PURGE SKB_DROP_REASON_NOT_SPECIFIED
#endif

#ifdef LACKS_DROP_NO_TX_TARGET
#define SKB_DROP_REASON_NO_TX_TARGET SKB_DROP_REASON_NOT_SPECIFIED
#endif

#ifdef LACKS_SK_IS_UDP
#define sk_is_udp(sk) ((sk)->sk_type == SOCK_DGRAM && (sk)->sk_protocol == IPPROTO_UDP)
#endif

#ifdef LACKS_RDMA_DEV_NET
#define rdma_dev_net(device) read_pnet(&(device)->coredev.rdma_net)
#endif

#ifdef LACKS_ALLOC_DEVICE_IN_NET
#define _ib_alloc_device(size, net) _ib_alloc_device(size)
#endif

#ifdef LACKS_SET_DMA_COHERENT
#define dev_set_dma_coherent(dev) ((dev)->dma_coherent = true)
#endif

#ifdef LACKS_DEBUGFS_CHANGE_NAME
static inline int rs_debugfs_rename(struct dentry *dentry, const char *name)
{
	struct dentry *parent, *other;
	int error = -EEXIST;

	if (IS_ERR_OR_NULL(dentry) || !strcmp(dentry->d_name.name, name))
		return 0;
	parent = dget_parent(dentry);
	/* debugfs_rename() does not say why it has failed. */
	other = debugfs_lookup(name, parent);
	if (IS_ERR_OR_NULL(other))
		error = IS_ERR_OR_NULL(debugfs_rename(parent, dentry, parent, name)) ? -EINVAL : 0;
	else
		dput(other);
	dput(parent);
	return error;
}

#define debugfs_change_name(dentry, format, name) rs_debugfs_rename(dentry, name)
#endif
