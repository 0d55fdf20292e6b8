// SPDX-License-Identifier: GPL-2.0

//! What the firmware says that it can do. The limits are those that a ConnectX-5 is thought to have.

use super::ifc::Bits;
use crate::{control, field, queues::events::LOG_MAX_CQ, violation, violation::Checked};

pub const LOG_MAX_QUEUE: u32 = 15;
pub const MAX_SEND_WQE: u32 = 1024;
pub const VECTORS: u16 = 16;

/// What differs from one firmware to another.
#[derive(Clone, Copy)]
pub struct Options {
    /// `ipoib_basic_offloads`: checksums and LSO on the verbs' UD QPs.
    pub basic_offloads: bool,
    pub enhanced: bool,
    pub cq_moderation: bool,
    /// `set_deth_sqpn`: MADs leave on a UD QP for each P_Key.
    pub deth_sqpn: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            basic_offloads: true,
            enhanced: true,
            cq_moderation: true,
            deth_sqpn: true,
        }
    }
}

impl control::Options for Options {
    fn switches(&mut self) -> Vec<(&'static str, &mut bool)> {
        vec![
            ("basic_offloads", &mut self.basic_offloads),
            ("enhanced", &mut self.enhanced),
            ("cq_moderation", &mut self.cq_moderation),
            ("deth_sqpn", &mut self.deth_sqpn),
        ]
    }
}

impl Options {
    /// Fills in the answer to QUERY_HCA_CAP for one `kind` of capability.
    pub fn describe(&self, kind: u32, answer: &mut [u8]) -> Checked {
        const GENERAL: u32 = 0;
        const ENHANCED_IPOIB: u32 = 6;
        const FLOW_TABLES: u32 = 7;

        macro_rules! set {
            ($bytes:expr, $layout:ident { $($name:ident: $value:expr),+ $(,)? }) => {{
                $($bytes.set_field(field!($layout.$name), $value as u32);)+
            }};
        }
        match kind {
            GENERAL => set!(
                answer,
                cmd_hca_cap {
                    num_ports: 1,
                    rc: 1,
                    ud: 1,
                    // Older drivers do not load without it.
                    xrc: 1,
                    block_lb_mc: 1,
                    vport_counters: 1,
                    // The clock never advances, but enhanced mode lets timestamps be turned on.
                    device_frequency_khz: 156_250,
                    max_qp_cnt: 255,
                    local_ca_ack_delay: 16,
                    stat_rate_support: 0xffff,
                    log_bf_reg_size: 9,
                    log_pg_sz: 12,
                    log_max_msg: 30,
                    log_max_pd: 23,
                    log_max_mkey: 24,
                    log_max_klm_list_size: 16,
                    log_max_eq: 7,
                    log_max_eq_sz: LOG_MAX_CQ,
                    log_max_cq: 24,
                    log_max_cq_sz: LOG_MAX_CQ,
                    log_max_qp: 18,
                    log_max_qp_sz: LOG_MAX_QUEUE,
                    log_max_srq: 23,
                    log_max_srq_sz: LOG_MAX_QUEUE,
                    log_max_wq_sz: LOG_MAX_QUEUE,
                    log_max_ra_req_qp: 4,
                    log_max_ra_res_qp: 4,
                    max_wqe_sz_sq: MAX_SEND_WQE,
                    max_wqe_sz_rq: 512,
                    log_max_mcg: 21,
                    max_qp_mcg: 240,
                    log_max_transport_domain: 16,
                    log_max_rqt: 16,
                    log_max_rqt_size: 11,
                    ipoib_basic_offloads: self.basic_offloads,
                    ipoib_enhanced_offloads: self.enhanced,
                    cq_moderation: self.cq_moderation,
                    cq_period_mode_modify: self.cq_moderation,
                    set_deth_sqpn: self.deth_sqpn,
                }
            ),
            ENHANCED_IPOIB => set!(answer, per_protocol_networking_offload_caps { csum_cap: 1 }),
            FLOW_TABLES => {
                let receive = field!(flow_table_nic_cap.flow_table_properties_nic_receive);
                set!(
                    answer.part_mut(receive),
                    flow_table_prop_layout {
                        ft_support: 1,
                        flow_modify_en: 1,
                        modify_root: 1,
                        identified_miss_table_mode: 1,
                        flow_table_modify: 1,
                        log_max_ft_size: 24,
                        max_ft_level: 255,
                    }
                );
            }
            _ => return Err(violation!(UnknownCommand, "capabilities of kind {kind}")),
        }
        Ok(())
    }
}
