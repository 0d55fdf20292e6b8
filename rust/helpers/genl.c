// SPDX-License-Identifier: GPL-2.0

#include <linux/netdevice.h>
#include <net/genetlink.h>
#include <net/sock.h>

struct sk_buff *rs_helper_genlmsg_new(size_t payload)
{
	return genlmsg_new(payload, GFP_KERNEL);
}

void rs_helper_genlmsg_end(struct sk_buff *skb, void *header)
{
	genlmsg_end(skb, header);
}

void rs_helper_genlmsg_cancel(struct sk_buff *skb, void *header)
{
	genlmsg_cancel(skb, header);
}

void rs_helper_nlmsg_free(struct sk_buff *skb)
{
	nlmsg_free(skb);
}

int rs_helper_genlmsg_reply(struct sk_buff *skb, struct genl_info *info)
{
	return genlmsg_reply(skb, info);
}

bool rs_helper_genl_has_listeners(const struct genl_family *family, struct net *net)
{
	return genl_has_listeners(family, net, 0);
}

void rs_helper_genlmsg_multicast_netns(const struct genl_family *family, struct net *net,
				       struct sk_buff *skb)
{
	/* If it might sleep, it would yield the CPU for each listener that is behind. */
	genlmsg_multicast_netns(family, net, skb, 0, 0, GFP_NOWAIT | __GFP_NOWARN);
}

void rs_helper_genl_set_err(const struct genl_family *family, struct net *net, int code)
{
	genl_set_err(family, net, 0, 0, code);
}

const struct nlattr *rs_helper_genlmsg_find_attr(const struct nlmsghdr *nlh, int type)
{
	return nlmsg_find_attr(nlh, GENL_HDRLEN, type);
}

void rs_helper_nla_nest_end(struct sk_buff *skb, struct nlattr *start)
{
	nla_nest_end(skb, start);
}

struct net *rs_helper_netlink_request_net(const struct sk_buff *request)
{
	return sock_net(request->sk);
}

u32 rs_helper_netlink_request_portid(const struct sk_buff *request)
{
	return NETLINK_CB(request).portid;
}

long *rs_helper_netlink_callback_args(struct netlink_callback *cb)
{
	return cb->args;
}

/* Of the devices with these operations, the one with the lowest index that is at least @from. */
struct net_device *rs_helper_dev_find_from_rcu(struct net *net, const struct net_device_ops *ops,
					       u32 from)
{
	struct net_device *dev, *found = NULL;
	u32 index, lowest = U32_MAX;

	for_each_netdev_rcu(net, dev) {
		index = READ_ONCE(dev->ifindex);
		if (dev->netdev_ops == ops && index >= from && index < lowest) {
			found = dev;
			lowest = index;
		}
	}
	return found;
}
