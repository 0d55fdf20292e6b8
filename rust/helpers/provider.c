// SPDX-License-Identifier: GPL-2.0

#include <linux/dma-direct.h>
#include <linux/dma-map-ops.h>
#include <linux/interrupt.h>
#include <linux/irq_work.h>
#include <linux/smp.h>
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

void *rs_helper_provider_dma_to_virt(struct device *dev, u64 address)
{
	return phys_to_virt(dma_to_phys(dev, address));
}

bool rs_helper_provider_virt_addr_valid(const void *address)
{
	return virt_addr_valid(address);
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
