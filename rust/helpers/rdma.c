// SPDX-License-Identifier: GPL-2.0

#include <rdma/ib_cache.h>
#include <rdma/ib_sa.h>
#include <rdma/ib_verbs.h>

bool rs_helper_rdma_protocol_ib(const struct ib_device *device, u32 port)
{
	return rdma_protocol_ib(device, port);
}

bool rs_helper_rdma_cap_opa_ah(struct ib_device *device, u32 port)
{
	return rdma_cap_opa_ah(device, port);
}

int rs_helper_rdma_mtu_from_attr(struct ib_device *device, u32 port, struct ib_port_attr *attr)
{
	return rdma_mtu_from_attr(device, port, attr);
}

/* The core's own copy of the counters is private to it, so this asks the provider for another. */
int rs_helper_ib_read_hw_counter(struct ib_device *device, u32 port, const char *name, u64 *value)
{
	struct rdma_hw_stats *stats;
	int i, error = -EOPNOTSUPP;

	if (!device->ops.alloc_hw_port_stats || !device->ops.get_hw_stats)
		return error;
	stats = device->ops.alloc_hw_port_stats(device, port);
	if (!stats)
		return -ENOMEM;
	for (i = 0; i < stats->num_counters; i++) {
		if (stats->descs[i].flags & IB_STAT_FLAG_OPTIONAL)
			set_bit(i, stats->is_disabled);
	}
	for (i = 0; i < stats->num_counters; i++) {
		if (!strcmp(stats->descs[i].name, name)) {
			error = device->ops.get_hw_stats(device, stats, port, i);
			*value = stats->value[i];
			break;
		}
	}
	rdma_free_hw_stats_struct(stats);
	return error;
}

/* The first index at which the port is a full member of a partition, or a negative errno. */
int rs_helper_ib_find_full_pkey(struct ib_device *device, u32 port)
{
	u16 pkey;
	int i;

	for (i = 0; !ib_get_cached_pkey(device, port, i, &pkey); i++) {
		if (pkey > 0x8000)
			return i;
	}
	return -ENOENT;
}

/* The address of the port itself, whose LID is @lid and whose first GID is @gid. */
void rs_helper_rdma_ah_attr_for_loopback(struct rdma_ah_attr *attr, struct ib_device *device,
					 u32 port, u32 lid, const u8 *gid)
{
	attr->type = rdma_ah_find_type(device, port);
	rdma_ah_set_port_num(attr, port);
	rdma_ah_set_dlid(attr, lid);
	if (rdma_is_grh_required(device, port)) {
		rdma_ah_set_grh(attr, NULL, 0, 0, 1, 0);
		memcpy(attr->grh.dgid.raw, gid, sizeof(attr->grh.dgid.raw));
	}
}

u32 rs_helper_rdma_start_port(const struct ib_device *device)
{
	return rdma_start_port(device);
}

u32 rs_helper_rdma_end_port(const struct ib_device *device)
{
	return rdma_end_port(device);
}

bool rs_helper_ib_device_uses_dim(const struct ib_device *device)
{
	return device->use_cq_dim && device->ops.modify_cq;
}

struct device *rs_helper_ib_device_parent(struct ib_device *device)
{
	return device->dev.parent;
}

int rs_helper_dev_num_vf(struct device *dev)
{
	return dev_num_vf(dev);
}

struct net *rs_helper_rdma_dev_net(struct ib_device *device)
{
	return rdma_dev_net(device);
}

struct ib_pd *rs_helper_ib_alloc_pd(struct ib_device *device, const char *owner)
{
	return __ib_alloc_pd(device, 0, owner);
}

/* ib_post_send(), without the stack variable that stands in for a null @bad_wr. */
int rs_helper_ib_post_send(struct ib_qp *qp, const struct ib_send_wr *wr,
			   const struct ib_send_wr **bad_wr)
{
	return qp->device->ops.post_send(qp, wr, bad_wr);
}

int rs_helper_ib_post_recv(struct ib_qp *qp, const struct ib_recv_wr *wr,
			   const struct ib_recv_wr **bad_wr)
{
	return ib_post_recv(qp, wr, bad_wr);
}

int rs_helper_ib_post_srq_recv(struct ib_srq *srq, const struct ib_recv_wr *wr,
			       const struct ib_recv_wr **bad_wr)
{
	return ib_post_srq_recv(srq, wr, bad_wr);
}

int rs_helper_ib_poll_cq(struct ib_cq *cq, int entries, struct ib_wc *wc)
{
	return ib_poll_cq(cq, entries, wc);
}

int rs_helper_ib_req_notify_next(struct ib_cq *cq)
{
	return ib_req_notify_cq(cq, IB_CQ_NEXT_COMP | IB_CQ_REPORT_MISSED_EVENTS);
}

int rs_helper_ib_dma_map_single_out(struct ib_device *device, void *start, size_t size, u64 *addr)
{
	*addr = ib_dma_map_single(device, start, size, DMA_TO_DEVICE);
	return ib_dma_mapping_error(device, *addr);
}

int rs_helper_ib_dma_map_page_out(struct ib_device *device, struct page *page, size_t offset,
				  size_t size, u64 *addr)
{
	*addr = ib_dma_map_page(device, page, offset, size, DMA_TO_DEVICE);
	return ib_dma_mapping_error(device, *addr);
}

/* Undoes either of the two above: the DMA API maps a single buffer as the page that holds it. */
void rs_helper_ib_dma_unmap_out(struct ib_device *device, u64 addr, size_t size)
{
	ib_dma_unmap_page(device, addr, size, DMA_TO_DEVICE);
}

void rs_helper_ib_dma_sync_in_for_cpu(struct ib_device *device, u64 addr, size_t size)
{
	ib_dma_sync_single_for_cpu(device, addr, size, DMA_FROM_DEVICE);
}

void rs_helper_ib_dma_sync_in_for_device(struct ib_device *device, u64 addr, size_t size)
{
	ib_dma_sync_single_for_device(device, addr, size, DMA_FROM_DEVICE);
}

__be32 rs_helper_sa_path_get_slid(struct sa_path_rec *rec)
{
	return sa_path_get_slid(rec);
}

__be32 rs_helper_sa_path_get_dlid(struct sa_path_rec *rec)
{
	return sa_path_get_dlid(rec);
}

void rs_helper_sa_path_set_dlid(struct sa_path_rec *rec, u32 dlid)
{
	sa_path_set_dlid(rec, dlid);
}
