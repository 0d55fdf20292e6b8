// SPDX-License-Identifier: GPL-2.0

#include <linux/kmemleak.h>
#include <linux/skbuff.h>
#include <rdma/ib_verbs.h>

#if IS_BUILTIN(CONFIG_KUNIT)
void rs_helper_skb_set_origin(struct sk_buff *skb, int iif, bool ignore_df)
{
	skb->skb_iif = iif;
	skb->ignore_df = ignore_df;
}

void rs_helper_kmemleak_not_leak(const void *object)
{
	kmemleak_not_leak(object);
}

struct ib_device *rs_helper_testing_alloc_device(size_t size)
{
	return _ib_alloc_device(size, &init_net);
}
#endif
