// SPDX-License-Identifier: GPL-2.0

//! How enhanced mode chooses a receive queue. Flow tables match a packet to a TIR, and the TIR's hash
//! of the packet picks an RQ from an RQT.

use super::{
    command::NUMBER,
    ifc::{self, Bits, Field},
    NUMBERS_END,
};
use crate::{field, require, table::Table, violation, violation::Checked};
use std::collections::BTreeMap;
use subnet::{
    ip::{Layout, TCP, UDP},
    smp::get16,
};

/// More than a chain of tables has, unless it is a loop.
const MOST_TABLES: usize = 64;

/// The fields of a packet that can be matched here.
const MATCHED: [Field; 3] = [
    field!(fte_match_param.outer_headers.ethertype),
    field!(fte_match_param.outer_headers.ip_version),
    field!(fte_match_param.outer_headers.ip_protocol),
];

/// A value for each of [`MATCHED`].
type Key = [u32; MATCHED.len()];

#[derive(Clone, Copy)]
enum Destination {
    Table(u32),
    Tir(u32),
    Drop,
}

struct Rule {
    mask: Key,
    value: Key,
    destination: Destination,
}

struct FlowTable {
    rules: BTreeMap<u32, Rule>,
    on_miss: Destination,
}

struct Tir {
    rqtn: u32,
    function: u32,
    key: [u8; 40],
    /// A bit for the source and the destination address, and then for each port.
    fields: u32,
}

pub struct Choice {
    pub rqn: u32,
    pub hash: u32,
    /// Which headers the hash covers, as a CQE says it.
    pub hash_kind: u8,
}

pub struct Steering {
    /// The first table for each underlay QP.
    roots: BTreeMap<u32, u32>,
    tables: Table<FlowTable>,
    /// The mask of each group of rules.
    groups: Table<Key>,
    tirs: Table<Tir>,
    rqts: Table<Vec<u32>>,
}

impl Default for Steering {
    fn default() -> Self {
        Self {
            roots: BTreeMap::new(),
            tables: Table::new("flow table", 1..NUMBERS_END),
            groups: Table::new("flow group", 1..NUMBERS_END),
            tirs: Table::new("TIR", 1..NUMBERS_END),
            rqts: Table::new("RQT", 1..NUMBERS_END),
        }
    }
}

fn on_miss(context: &[u8]) -> Destination {
    match context.field(field!(flow_table_context.table_miss_action)) {
        ifc::MLX5_FLOW_TABLE_MISS_ACTION_FWD => {
            Destination::Table(context.field(field!(flow_table_context.table_miss_id)))
        }
        _ => Destination::Drop,
    }
}

fn mask(criteria: &[u8]) -> Key {
    let mut others = criteria.to_vec();
    MATCHED
        .into_iter()
        .for_each(|field| others.set_field(field, 0));
    // The driver always makes groups for aRFS, so other fields only make a group match nothing.
    match others
        .iter()
        .take(ifc::len::<ifc::fte_match_param>())
        .all(|byte| *byte == 0)
    {
        true => MATCHED.map(|field| criteria.field(field)),
        false => [u32::MAX; MATCHED.len()],
    }
}

fn rq_list(context: &[u8]) -> Vec<u32> {
    let entries = context
        .get(ifc::len::<ifc::rqtc>()..)
        .unwrap_or_default()
        .chunks_exact(4);
    let count = context.field(field!(rqtc.rqt_actual_size)) as usize;
    entries
        .take(count)
        .map(|entry| entry.field(field!(rq_num.rq_num)))
        .collect()
}

fn toeplitz(key: &[u8; 40], input: &[u8]) -> u32 {
    let window = |bit: usize| {
        let bytes = key[bit / 8..][..5]
            .iter()
            .fold(0, |all, byte| (all << 8) | u64::from(*byte));
        (bytes >> (8 - bit % 8)) as u32
    };
    let ones = (0..8 * input.len()).filter(|bit| input[bit / 8] & (0x80 >> (bit % 8)) != 0);
    ones.fold(0, |hash, bit| hash ^ window(bit))
}

impl Tir {
    fn set_hash(&mut self, context: &[u8]) {
        self.function = context.field(field!(tirc.rx_hash_fn));
        self.key = context.bytes(field!(tirc.rx_hash_toeplitz_key));
        self.fields = context.field(field!(tirc.rx_hash_field_selector_outer.selected_fields));
    }

    fn hash(&self, frame: &[u8]) -> Option<(u32, u8)> {
        const ADDRESSES: u32 = 0x3;
        const PORTS: u32 = 0xc;

        let layout = Layout::of(frame).filter(|_| self.fields & ADDRESSES != 0)?;
        let mut input = frame[layout.addresses].to_vec();
        let mut kind = if layout.is_ipv4 { 1 << 2 } else { 2 << 2 };
        let ports = frame[layout.payload.start..]
            .get(..4)
            .filter(|_| self.fields & PORTS != 0);
        if let (Some(ports), Some(protocol @ (TCP | UDP))) = (ports, layout.protocol) {
            input.extend(ports);
            kind |= if protocol == TCP { 1 << 6 } else { 2 << 6 };
        }
        let hash = match self.function {
            ifc::MLX5_RX_HASH_FN_TOEPLITZ => toeplitz(&self.key, &input),
            _ => input
                .iter()
                .fold(0, |hash, byte| hash ^ byte)
                .reverse_bits()
                .into(),
        };
        Some((hash, kind))
    }
}

impl Steering {
    /// Carries out any command that has not been recognised before.
    pub fn execute(&mut self, opcode: u32, input: &[u8], output: &mut [u8]) -> Checked {
        let (number, table) = (
            input.field(NUMBER),
            input.field(field!(set_fte_in.table_id)),
        );
        let index = input.field(field!(set_fte_in.flow_index));
        let mut created = |number: Checked<u32>| number.map(|it| output.set_field(NUMBER, it));
        match opcode {
            ifc::MLX5_CMD_OP_CREATE_FLOW_TABLE => created(self.tables.insert(FlowTable {
                rules: BTreeMap::new(),
                on_miss: on_miss(input.part(field!(create_flow_table_in.flow_table_context))),
            }))?,
            ifc::MLX5_CMD_OP_MODIFY_FLOW_TABLE => {
                let context = input.part(field!(modify_flow_table_in.flow_table_context));
                self.tables.get(table)?.on_miss = on_miss(context);
            }
            ifc::MLX5_CMD_OP_DESTROY_FLOW_TABLE => _ = self.tables.remove(table)?,
            ifc::MLX5_CMD_OP_SET_FLOW_TABLE_ROOT => {
                let qpn = input.field(field!(set_flow_table_root_in.underlay_qpn));
                match input.flag(field!(set_flow_table_root_in.op_mod)) {
                    true => self.roots.remove(&qpn),
                    false => self.roots.insert(qpn, table),
                };
            }
            ifc::MLX5_CMD_OP_CREATE_FLOW_GROUP => {
                let mask = mask(input.part(field!(create_flow_group_in.match_criteria)));
                created(self.groups.insert(mask))?;
            }
            ifc::MLX5_CMD_OP_DESTROY_FLOW_GROUP => {
                self.groups
                    .remove(input.field(field!(destroy_flow_group_in.group_id)))?;
            }
            ifc::MLX5_CMD_OP_SET_FLOW_TABLE_ENTRY => {
                let rule = self.rule(input.part(field!(set_fte_in.flow_context)))?;
                self.tables.get(table)?.rules.insert(index, rule);
            }
            ifc::MLX5_CMD_OP_DELETE_FLOW_TABLE_ENTRY => {
                _ = self.tables.get(table)?.rules.remove(&index)
            }
            ifc::MLX5_CMD_OP_CREATE_TIR => {
                let context = input.part(field!(create_tir_in.ctx));
                require!(
                    context.flag(field!(tirc.disp_type)),
                    UnknownCommand,
                    "a TIR without an RQT"
                );
                let rqtn = context.field(field!(tirc.indirect_table));
                self.rqts.get(rqtn)?;
                let mut tir = Tir {
                    rqtn,
                    function: 0,
                    key: [0; 40],
                    fields: 0,
                };
                tir.set_hash(context);
                created(self.tirs.insert(tir))?;
            }
            ifc::MLX5_CMD_OP_MODIFY_TIR => {
                let tir = self.tirs.get(number)?;
                if input.flag(field!(modify_tir_in.bitmask.hash)) {
                    tir.set_hash(input.part(field!(modify_tir_in.ctx)));
                }
            }
            ifc::MLX5_CMD_OP_DESTROY_TIR => _ = self.tirs.remove(number)?,
            ifc::MLX5_CMD_OP_CREATE_RQT => {
                created(
                    self.rqts
                        .insert(rq_list(input.part(field!(create_rqt_in.rqt_context)))),
                )?;
            }
            ifc::MLX5_CMD_OP_MODIFY_RQT => {
                *self.rqts.get(number)? = rq_list(input.part(field!(modify_rqt_in.ctx)));
            }
            ifc::MLX5_CMD_OP_DESTROY_RQT => _ = self.rqts.remove(number)?,
            _ => return Err(violation!(UnknownCommand, "the model lacks it")),
        }
        Ok(())
    }

    fn rule(&mut self, context: &[u8]) -> Checked<Rule> {
        let first = context.part(field!(flow_context.destination));
        let id = first.field(field!(dest_format_struct.destination_id));
        let destination = match first.field(field!(dest_format_struct.destination_type)) {
            ifc::MLX5_IFC_FLOW_DESTINATION_TYPE_FLOW_TABLE => Destination::Table(id),
            ifc::MLX5_IFC_FLOW_DESTINATION_TYPE_TIR => Destination::Tir(id),
            _ => Destination::Drop,
        };
        Ok(Rule {
            mask: *self
                .groups
                .get(context.field(field!(flow_context.group_id)))?,
            value: MATCHED.map(|field| context.part(field!(flow_context.match_value)).field(field)),
            destination,
        })
    }

    /// The RQ for a frame that has reached an underlay QP, unless it is to be dropped.
    pub fn choose(&self, qpn: u32, frame: &[u8]) -> Option<Choice> {
        let (version, protocol) = Layout::of(frame).map_or((0, 0), |layout| {
            (
                if layout.is_ipv4 { 4 } else { 6 },
                layout.protocol.unwrap_or(0).into(),
            )
        });
        let key: Key = [get16(frame.get(..2)?, 0).into(), version, protocol];
        let matches =
            |rule: &&Rule| (0..key.len()).all(|at| (key[at] ^ rule.value[at]) & rule.mask[at] == 0);

        let first = Destination::Table(*self.roots.get(&qpn)?);
        let way = std::iter::successors(Some(first), |destination| {
            let Destination::Table(number) = destination else {
                return None;
            };
            let table = self.tables.objects.get(number)?;
            Some(
                table
                    .rules
                    .values()
                    .find(matches)
                    .map_or(table.on_miss, |rule| rule.destination),
            )
        });
        let Destination::Tir(tirn) = way.take(MOST_TABLES).last()? else {
            return None;
        };
        let tir = self.tirs.objects.get(&tirn)?;
        let (hash, hash_kind) = tir.hash(frame).unwrap_or_default();
        let rqs = self.rqts.objects.get(&tir.rqtn)?;
        let rqn = rqs[(hash as usize).checked_rem(rqs.len())?];
        Some(Choice {
            rqn,
            hash,
            hash_kind,
        })
    }
}

#[cfg(test)]
mod tests {
    /// The first of the examples in Microsoft's specification of RSS.
    #[test]
    fn toeplitz_gives_the_published_hash() {
        let key = *b"\x6d\x5a\x56\xda\x25\x5b\x0e\xc2\x41\x67\x25\x3d\x43\xa3\x8f\xb0\xd0\xca\x2b\xcb\
                     \xae\x7b\x30\xb4\x77\xcb\x2d\xa3\x80\x30\xf2\x0c\x6a\x42\xb7\x3b\xbe\xac\x01\xfa";
        let input = [66, 9, 149, 187, 161, 142, 100, 80, 0x0a, 0xea, 0x06, 0xe6];
        assert_eq!(super::toeplitz(&key, &input[..8]), 0x323e_8fc2);
        assert_eq!(super::toeplitz(&key, &input), 0x51cc_c178);
    }
}
