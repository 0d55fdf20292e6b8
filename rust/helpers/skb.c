// SPDX-License-Identifier: GPL-2.0

#include <linux/icmpv6.h>
#include <linux/netdevice.h>
#include <linux/skbuff.h>
#include <net/checksum.h>
#include <net/icmp.h>
#include <net/sock.h>
#include <net/udp.h>

#define SKB_BUILD_HEAD 1024
/* What such a head has left for headers. L1_CACHE_BYTES stands for NET_SKB_PAD, which is no constant. */
#define SKB_BUILD_ROOM ((int)SKB_WITH_OVERHEAD(SKB_BUILD_HEAD) - L1_CACHE_BYTES - NET_IP_ALIGN - 3)

struct page *rs_helper_skb_frag_page(const skb_frag_t *frag)
{
	return skb_frag_page(frag);
}

/* skb_linearize() leaves the freed fragments in truesize. */
void rs_helper_skb_linearize_received(struct sk_buff *skb)
{
	if (!skb_linearize(skb))
		skb->truesize = SKB_TRUESIZE(skb_end_offset(skb));
}

void rs_helper_get_rx_page(struct page *page)
{
	get_page(page);
}

void rs_helper_put_released_page(struct page *page)
{
	put_page(page);
}

/* With softirqs off, the packet's memory can go to the cache that the next one is taken from. */
void rs_helper_skb_consume_any(struct sk_buff *skb)
{
	napi_consume_skb(skb, in_softirq() && !in_hardirq() && !irqs_disabled());
}

bool rs_helper_pskb_may_pull(struct sk_buff *skb, unsigned int len)
{
	return pskb_may_pull(skb, len);
}

int rs_helper_skb_cow_head(struct sk_buff *skb, unsigned int headroom)
{
	return skb_cow_head(skb, headroom);
}

int rs_helper_skb_unclone(struct sk_buff *skb)
{
	return skb_unclone(skb, GFP_ATOMIC);
}

int rs_helper_skb_linearize(struct sk_buff *skb)
{
	return skb_linearize(skb);
}

void rs_helper_skb_orphan(struct sk_buff *skb)
{
	skb_orphan(skb);
}

bool rs_helper_skb_is_from_packet_socket(const struct sk_buff *skb)
{
	return skb->sk && skb->sk->sk_family == AF_PACKET;
}

/* TCP small queues allow a socket far less than its send buffer. */
bool rs_helper_skb_sender_blocks_within(const struct sk_buff *skb, int bytes)
{
	const struct sock *sk = skb->sk;

	if (!sk || !sk_fullsock(sk) || !skb->destructor)
		return false;
	return sk_is_tcp(sk) || READ_ONCE(sk->sk_sndbuf) <= bytes;
}

u32 rs_helper_skb_priority(const struct sk_buff *skb)
{
	return skb->priority;
}

/* A tunnel names the protocol that it has wrapped. */
bool rs_helper_skb_has_inner_protocol(const struct sk_buff *skb)
{
	return skb->inner_protocol;
}

bool rs_helper_skb_has_partial_sock(const struct sk_buff *skb)
{
	return skb->sk && !sk_fullsock(skb->sk);
}

/* The ports of the TCP or UDP socket that sent it, or else any hash that it has, or else 0. */
u32 rs_helper_skb_known_flow(const struct sk_buff *skb)
{
	const struct sock *sk = skb->sk;

	if (sk && (!sk_fullsock(sk) || sk_is_tcp(sk) || sk_is_udp(sk)))
		return (u32)ntohs(READ_ONCE(sk->sk_dport)) << 16 | READ_ONCE(sk->sk_num);
	return skb_get_hash_raw(skb);
}

bool rs_helper_skb_ignore_df(const struct sk_buff *skb)
{
	return skb->ignore_df;
}

int rs_helper_skb_iif(const struct sk_buff *skb)
{
	return skb->skb_iif;
}

bool rs_helper_skb_csum_is_partial(const struct sk_buff *skb)
{
	return skb->ip_summed == CHECKSUM_PARTIAL;
}

int rs_helper_skb_checksum_start_offset(const struct sk_buff *skb)
{
	return skb_checksum_start_offset(skb);
}

u16 rs_helper_skb_csum_offset(const struct sk_buff *skb)
{
	return skb->csum_offset;
}

/*
 * skb_checksum_help(), less its cost for a small packet. Checks the offsets first: a packet socket
 * can set any, and that function warns if they lie outside the linear data.
 */
int rs_helper_skb_finish_checksum(struct sk_buff *skb)
{
	int start = skb_checksum_start_offset(skb);
	__sum16 *field;

	if (skb_is_gso(skb))
		return -EINVAL;
	if (skb->ip_summed != CHECKSUM_PARTIAL)
		return 0;
	if (start < 0 || start + skb->csum_offset + 2 > skb_headlen(skb))
		return -EINVAL;
	if (skb_is_nonlinear(skb) || skb_cloned(skb))
		return skb_checksum_help(skb);
	field = (__sum16 *)(skb->data + start + skb->csum_offset);
	*field = csum_fold(csum_partial(skb->data + start, skb->len - start, 0)) ?: CSUM_MANGLED_0;
	skb->ip_summed = CHECKSUM_NONE;
	return 0;
}

bool rs_helper_skb_needs_offload(const struct sk_buff *skb)
{
	return skb->ip_summed == CHECKSUM_PARTIAL || skb_is_gso(skb);
}

bool rs_helper_skb_segments_exceed_mtu(const struct sk_buff *skb, const struct net_device *dev)
{
	return skb_is_gso(skb) && !skb_gso_validate_network_len(skb, READ_ONCE(dev->mtu));
}

int rs_helper_skb_transport_offset(const struct sk_buff *skb)
{
	return skb_transport_offset(skb);
}

int rs_helper_skb_network_offset(const struct sk_buff *skb)
{
	return skb_network_offset(skb);
}

int rs_helper_skb_copy_shared_frags(struct sk_buff *skb)
{
	if (!skb_has_shared_frag(skb))
		return 0;
	/* The copy drops a reference to each page, so the skb must have one. */
	skb_zcopy_downgrade_managed(skb);
	return skb_copy_ubufs(skb, GFP_ATOMIC | __GFP_NOWARN);
}

u16 rs_helper_skb_checksum_after(const struct sk_buff *skb, const void *prefix, int len)
{
	return (__force u16)csum_fold(skb_checksum(skb, 0, skb->len, csum_partial(prefix, len, 0)));
}

/* Each counts from skb->data. */
struct rs_tunnel_offsets {
	int transport;
	int inner_mac;
	int inner_network;
	int inner_transport;
};

bool rs_helper_skb_get_tunnel(const struct sk_buff *skb, struct rs_tunnel_offsets *offsets)
{
	if (!skb->encapsulation)
		return false;
	offsets->transport = skb_transport_offset(skb);
	offsets->inner_mac = skb_inner_mac_header(skb) - skb->data;
	offsets->inner_network = skb_inner_network_offset(skb);
	offsets->inner_transport = skb_inner_transport_offset(skb);
	return true;
}

/* @protocol is that of the inner network header, as after GRO. */
void rs_helper_skb_set_tunnel(struct sk_buff *skb, const struct rs_tunnel_offsets *offsets,
			      u16 protocol)
{
	skb->encapsulation = 1;
	skb_set_transport_header(skb, offsets->transport);
	skb_set_inner_mac_header(skb, offsets->inner_mac);
	skb_set_inner_network_header(skb, offsets->inner_network);
	skb_set_inner_transport_header(skb, offsets->inner_transport);
	skb_set_inner_protocol(skb, htons(protocol));
}

/* For a received UDP packet whose data starts at its IP header, and whose headers are linear. */
bool rs_helper_skb_is_for_udp_tunnel(const struct sk_buff *skb)
{
	const struct ipv6hdr *ip6 __maybe_unused = (void *)skb->data;
	const struct iphdr *ip = (void *)skb->data;
	const struct udphdr *udp = udp_hdr(skb);
	struct net *net = dev_net(skb->dev);
	struct sock *sk = NULL;
	bool is_tunnel;

	rcu_read_lock();
	if (ip->version == 4)
		sk = __udp4_lib_lookup(net, ip->saddr, udp->source, ip->daddr, udp->dest,
				       skb->dev->ifindex, 0, RS_UDP_LOOKUP_REST(net));
#if IS_ENABLED(CONFIG_IPV6)
	else
		sk = __udp6_lib_lookup(net, &ip6->saddr, udp->source, &ip6->daddr, udp->dest,
				       skb->dev->ifindex, 0, RS_UDP_LOOKUP_REST(net));
#endif
	is_tunnel = sk && READ_ONCE(udp_sk(sk)->encap_rcv);
	rcu_read_unlock();
	return is_tunnel;
}

/* Puts a received packet's link header back in front, where segmenting expects it. */
int rs_helper_skb_push_mac(struct sk_buff *skb)
{
	int len = skb->data - skb_mac_header(skb);

	skb_reset_network_header(skb);
	__skb_push(skb, len);
	return len;
}

void rs_helper_skb_set_device(struct sk_buff *skb, struct net_device *dev)
{
	skb->dev = dev;
}

void rs_helper_skb_set_csum_complete(struct sk_buff *skb)
{
	skb->csum = csum_partial(skb->data, skb->len, 0);
	skb->ip_summed = CHECKSUM_COMPLETE;
}

/* The timestamp code follows skb->dev, on which an skb holds no reference. */
void rs_helper_skb_tx_timestamp(struct sk_buff *skb, struct net_device *dev)
{
	skb->dev = dev;
	skb_tx_timestamp(skb);
}

/* For a packet whose data starts at its network header. */
void rs_helper_skb_set_network(struct sk_buff *skb, struct net_device *dev, u16 protocol)
{
	skb->dev = dev;
	skb->protocol = htons(protocol);
	skb_reset_network_header(skb);
}

/* Makes room for a link header of @link_len bytes, and for @len bytes of data aligned after it. */
static __always_inline void rs_put_received(struct sk_buff *skb, unsigned int link_len,
					    unsigned int len)
{
	skb_reserve(skb, -(NET_IP_ALIGN + link_len) & 3);
	skb_reset_mac_header(skb);
	skb_reserve(skb, link_len);
	skb->tail += len;
	skb->len += len;
}

struct sk_buff *rs_helper_napi_alloc_received(struct napi_struct *napi, unsigned int link_len,
					      unsigned int len)
{
	struct sk_buff *skb = napi_alloc_skb(napi, 3 + link_len + len);

	if (likely(skb))
		rs_put_received(skb, link_len, len);
	return skb;
}

/*
 * The same for an skb whose head is the last SKB_BUILD_HEAD bytes of an order-0 page, and whose one
 * fragment is @size bytes at @off of that page. Takes the page, unless it returns NULL.
 */
struct sk_buff *rs_helper_napi_build_received(struct napi_struct *napi, unsigned int link_len,
					      unsigned int len, struct page *page, int off, int size)
{
	void *head = lowmem_page_address(page) + PAGE_SIZE - SKB_BUILD_HEAD;
	struct skb_shared_info *shinfo = head + SKB_WITH_OVERHEAD(SKB_BUILD_HEAD);
	struct sk_buff *skb = napi_build_skb(head, SKB_BUILD_HEAD);

	if (unlikely(!skb))
		return NULL;
	BUILD_BUG_ON(NET_SKB_PAD > L1_CACHE_BYTES);
	skb->dev = napi->dev;
	skb_reserve(skb, NET_SKB_PAD + NET_IP_ALIGN);
	rs_put_received(skb, link_len, len);
	rs_share_rx_page(skb, page);
	/* skb_add_rx_frag(), less what building the head has done for this page. */
	__skb_fill_page_desc_noacc(shinfo, 0, page, off, size);
	shinfo->nr_frags = 1;
	skb_len_add(skb, size);
	skb->truesize += PAGE_SIZE - size;
	return skb;
}

/* A @hash of 0 is none. */
void rs_helper_skb_set_received(struct sk_buff *skb, u16 protocol, u8 pkt_type, u16 queue, u32 hash,
				bool is_verified)
{
	if (hash)
		skb_set_hash(skb, hash, PKT_HASH_TYPE_L4);
	skb->protocol = htons(protocol);
	skb_record_rx_queue(skb, queue);
	skb->pkt_type = pkt_type;
	if (is_verified)
		skb->ip_summed = CHECKSUM_UNNECESSARY;
}

void rs_helper_skb_dst_update_pmtu(struct sk_buff *skb, u32 mtu)
{
	skb_dst_update_pmtu_no_confirm(skb, mtu);
}

void rs_helper_icmp_frag_needed(struct sk_buff *skb, u32 mtu)
{
	icmp_ndo_send(skb, ICMP_DEST_UNREACH, ICMP_FRAG_NEEDED, htonl(mtu));
}

#if IS_ENABLED(CONFIG_IPV6)
void rs_helper_icmpv6_too_big(struct sk_buff *skb, u32 mtu)
{
	icmpv6_ndo_send(skb, ICMPV6_PKT_TOOBIG, 0, mtu);
}
#endif

void *rs_helper_lowmem_page_address(const struct page *page)
{
	return lowmem_page_address(page);
}

struct sk_buff **rs_helper_skb_next(struct sk_buff *skb)
{
	return &skb->next;
}

/* Makes the ends of a queue point to @list again, which Rust may have moved or only zeroed. */
void rs_helper_skb_queue_moved(struct sk_buff_head *list)
{
	if (skb_queue_len(list))
		list->next->prev = list->prev->next = (struct sk_buff *)list;
	else
		__skb_queue_head_init(list);
}

void rs_helper___skb_queue_tail(struct sk_buff_head *list, struct sk_buff *skb)
{
	__skb_queue_tail(list, skb);
}

struct sk_buff *rs_helper___skb_dequeue(struct sk_buff_head *list)
{
	return __skb_dequeue(list);
}

struct sk_buff *rs_helper_skb_peek(const struct sk_buff_head *list)
{
	return skb_peek(list);
}

void rs_helper_skb_queue_splice_tail_init(struct sk_buff_head *list, struct sk_buff_head *head)
{
	skb_queue_splice_tail_init(list, head);
}

void rs_helper_skb_queue_orphan(struct sk_buff_head *list)
{
	struct sk_buff *skb;

	skb_queue_walk(list, skb)
		skb_orphan(skb);
}
