// SPDX-License-Identifier: GPL-2.0
/* What page_pool.rs and plain_pages.rs call. */

#if defined(LACKS_PAGE_POOL_DMA_MAPPED) || defined(LACKS_PAGE_POOL_NETDEV)
struct page *rs_helper_alloc_rx_pages(gfp_t flags, unsigned int order)
{
	return alloc_pages(flags | __GFP_COMP, order);
}

int rs_helper_map_rx_page(struct device *dev, struct page *page, u64 *address)
{
	*address = dma_map_page(dev, page, 0, page_size(page), DMA_FROM_DEVICE);
	return dma_mapping_error(dev, *address);
}

/* What was received has been synchronised for the CPU already. */
void rs_helper_unmap_rx_page(struct device *dev, struct page *page, u64 address)
{
	dma_unmap_page_attrs(dev, address, page_size(page), DMA_FROM_DEVICE, DMA_ATTR_SKIP_CPU_SYNC);
}

void rs_helper_put_rx_page(struct page *page)
{
	put_page(page);
}

void rs_helper_skb_add_rx_page(struct sk_buff *skb, int i, struct page *page, int off, int size,
			       unsigned int truesize)
{
	skb_add_rx_frag(skb, i, page, off, size, truesize);
}

/* For an skb that has its head and one fragment in @page. */
static void rs_share_rx_page(struct sk_buff *skb, struct page *page)
{
	get_page(page);
}
#else
/* Linux 7.3 lowers a larger size to this, and some kernels refuse one. */
#define RS_MAX_POOL_SIZE 16384U

/*
 * A pool may serve several interfaces and outlive them all, so it is listed under the loopback
 * device, where the core puts the pools of interfaces that are gone. With no device at all, the
 * core would warn each minute for as long as a socket holds one of a destroyed pool's pages.
 *
 * A pool with no node of its own would free the pages that it recycles whenever a CPU of another
 * node refills from it.
 *
 * @dev is NULL if the pages need no mapping.
 */
struct page_pool *rs_helper_page_pool_create_rx(struct device *dev, unsigned int pool_size,
						unsigned int order)
{
	return page_pool_create(&(struct page_pool_params){
		.flags = dev ? PP_FLAG_DMA_MAP | PP_FLAG_DMA_SYNC_DEV : 0,
		.order = order,
		.pool_size = min(pool_size, RS_MAX_POOL_SIZE),
		.nid = dev && dev_to_node(dev) != NUMA_NO_NODE ? dev_to_node(dev) : numa_mem_id(),
		.dev = dev,
		.dma_dir = DMA_FROM_DEVICE,
		.max_len = PAGE_SIZE << order,
		.netdev = init_net.loopback_dev,
	});
}

u64 rs_helper_page_pool_get_dma_addr(struct page *page)
{
	return page_pool_get_dma_addr(page);
}

void rs_helper_put_rx_page(struct page *page)
{
	page_pool_put_full_page(page->pp, page, false);
}

void rs_helper_skb_add_rx_page(struct sk_buff *skb, int i, struct page *page, int off, int size,
			       unsigned int truesize)
{
	skb_add_rx_frag(skb, i, page, off, size, truesize);
	skb_mark_for_recycle(skb);
}

static void rs_share_rx_page(struct sk_buff *skb, struct page *page)
{
	page_pool_fragment_page(page, 2);
	skb_mark_for_recycle(skb);
}
#endif
