// SPDX-License-Identifier: GPL-2.0

#include <linux/dma-direct.h>
#include <linux/dma-map-ops.h>
#include <linux/interrupt.h>
#include <linux/irq_work.h>
#include <linux/platform_device.h>
#include <linux/smp.h>
#include <linux/swiotlb.h>
#include <rdma/ib_verbs.h>

struct ib_device *rs_helper_provider_alloc_device(size_t size)
{
	return _ib_alloc_device(size, &init_net);
}

void rs_helper_provider_set_parent(struct ib_device *device, struct device *parent)
{
	device->dev.parent = parent;
}

bool rs_helper_provider_has_dma_ops(struct device *dev)
{
	return get_dma_ops(dev);
}

bool rs_helper_provider_dma_is_coherent(struct device *dev)
{
	return dev_is_dma_coherent(dev);
}

/* The CPU does the device's DMA, so it is coherent even where firmware must say so. */
void rs_helper_provider_set_dma_coherent(struct device *dev)
{
#ifdef CONFIG_ARCH_HAS_SYNC_DMA_FOR_DEVICE
	dev_set_dma_coherent(dev);
#endif
}

/* What to add to a DMA address to get its kernel address. Any object in the linear map tells. */
size_t rs_helper_provider_dma_offset(struct device *dev)
{
	return (size_t)dev - phys_to_dma(dev, virt_to_phys(dev));
}

/*
 * Gives a platform device that never needs bouncing a pool with no buffers, as
 * a restricted DMA pool would. As platform data, it is freed with the device.
 */
bool rs_helper_provider_add_empty_pool(struct device *dev)
{
#ifdef CONFIG_SWIOTLB
	static const struct io_tlb_mem empty;

	if (!is_swiotlb_force_bounce(dev) &&
	    !platform_device_add_data(to_platform_device(dev), &empty, sizeof(empty))) {
		dev->dma_io_tlb_mem = dev_get_platdata(dev);
		return true;
	}
#endif
	return false;
}

void rs_helper_provider_force_bounce(struct device *dev, bool force)
{
#ifdef CONFIG_SWIOTLB
	WRITE_ONCE(dev->dma_io_tlb_mem->force_bounce, force);
#endif
}

bool rs_helper_provider_can_map(struct ib_device *device, void *buffer, size_t size)
{
	u64 address = ib_dma_map_single(device, buffer, size, DMA_TO_DEVICE);

	if (ib_dma_mapping_error(device, address))
		return false;
	ib_dma_unmap_single(device, address, size, DMA_TO_DEVICE);
	return true;
}

bool rs_helper_provider_virt_addr_valid(const void *address)
{
	return virt_addr_valid(address);
}

/*
 * Finds a stretch of the linear map that passes virt_addr_valid() throughout.
 * On x86-64 its answer is the same for a whole subsection. The search ends at
 * 4 GiB, since memory above that may be unplugged.
 */
size_t rs_helper_provider_unbroken_memory(size_t *start)
{
	size_t size = 0;

	*start = PAGE_OFFSET;
#ifdef CONFIG_X86_64
	while (size < SZ_4G && virt_addr_valid(*start + size))
		size += SUBSECTION_SIZE;
#endif
	return size;
}

void rs_helper_provider_init_irq_work(struct irq_work *work, void (*func)(struct irq_work *))
{
	init_irq_work(work, func);
}

void rs_helper_provider_init_csd(call_single_data_t *csd, smp_call_func_t func, void *info)
{
	INIT_CSD(csd, func, info);
}

void rs_helper_provider_tasklet_schedule(struct tasklet_struct *tasklet)
{
	tasklet_schedule(tasklet);
}

bool rs_helper_provider_in_hardirq(void)
{
	return in_hardirq();
}

void rs_helper_provider_set_sg_dma(struct scatterlist *sg, u64 address, u32 length)
{
	sg_dma_address(sg) = address;
	sg_dma_len(sg) = length;
}
