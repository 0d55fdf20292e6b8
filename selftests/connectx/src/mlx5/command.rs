// SPDX-License-Identifier: GPL-2.0

//! The command queue, and the commands that concern the whole card.

use super::{
    events,
    ifc::{self, Bits, Field},
    receive, Mlx5, Objects,
};
use crate::{
    fabric::{Count, Hca},
    field,
    firmware::{get64, status, Failure},
    host::Memory,
    require,
    table::Table,
    violation,
    violation::Checked,
};
use subnet::{
    faults::Verb,
    smp::{self, get32},
};

const SLOT_LEN: usize = 64;
/// What a slot itself holds of the input, and of the output. The rest is in a chain of mailboxes.
const IN_SLOT: usize = 16;
const MAILBOX_DATA: usize = 512;
const MAILBOX_NEXT: u64 = 560;
const LONGEST: usize = 1 << 20;

/// Offsets in a slot.
mod at {
    pub const INPUT_LEN: usize = 4;
    pub const INPUT_MAILBOX: usize = 8;
    pub const INPUT: usize = 16;
    pub const OUTPUT: usize = 32;
    pub const OUTPUT_MAILBOX: usize = 48;
    pub const OUTPUT_LEN: usize = 56;
    pub const OWNER: usize = 63;
}

/// Where nearly every command has the number of its object, and its answer that of a new one.
pub const NUMBER: Field = field!(destroy_qp_in.qpn);

/// The addresses of the mailboxes that hold what a slot has no room for of `len` bytes.
fn chain(memory: &Memory, mut next: u64, len: usize) -> Checked<Vec<u64>> {
    require!(
        (8..=LONGEST).contains(&len),
        BadCommand,
        "a message of {len} bytes"
    );
    let follow = |_| {
        let address = next;
        next = u64::from_be_bytes(memory.read(address.wrapping_add(MAILBOX_NEXT))?);
        Ok(address)
    };
    (0..len.saturating_sub(IN_SLOT).div_ceil(MAILBOX_DATA))
        .map(follow)
        .collect()
}

/// The verb for which a test can have a command refused. A QP can always be reset.
fn verb(opcode: u32) -> Option<Verb> {
    Some(match opcode {
        ifc::MLX5_CMD_OP_ALLOC_PD => Verb::AllocPd,
        ifc::MLX5_CMD_OP_CREATE_CQ => Verb::CreateCq,
        ifc::MLX5_CMD_OP_MODIFY_CQ => Verb::ModifyCq,
        ifc::MLX5_CMD_OP_CREATE_RMP => Verb::CreateSrq,
        ifc::MLX5_CMD_OP_MODIFY_RMP => Verb::ModifySrq,
        ifc::MLX5_CMD_OP_CREATE_QP => Verb::CreateQp,
        ifc::MLX5_CMD_OP_RST2INIT_QP..=ifc::MLX5_CMD_OP_2ERR_QP => Verb::ModifyQp,
        ifc::MLX5_CMD_OP_ATTACH_TO_MCG => Verb::AttachMcast,
        _ => return None,
    })
}

impl Mlx5 {
    /// Carries out the commands in the slots that have a bit in `slots`.
    pub(super) fn run_commands(&mut self, hca: &mut Hca, slots: u32) -> Checked {
        for slot in (0..32).filter(|slot| slots & (1 << slot) != 0) {
            // The driver polls for the commands that create and destroy that EQ.
            let had_eq = self.objects.events.reports_commands();
            self.run_command(hca, self.commands + slot * SLOT_LEN as u64)?;
            if had_eq {
                events::report_command(&mut self.objects.events, hca, 1 << slot)?;
            }
        }
        Ok(())
    }

    fn run_command(&mut self, hca: &mut Hca, address: u64) -> Checked {
        let mut slot: [u8; SLOT_LEN] = hca.memory.read(address)?;
        require!(
            slot[at::OWNER] & 1 != 0,
            BadDoorbell,
            "the command at {address:#x} is not ours"
        );
        let [input_len, output_len] =
            [at::INPUT_LEN, at::OUTPUT_LEN].map(|it| get32(&slot, it) as usize);
        let inputs = chain(&hca.memory, get64(&slot, at::INPUT_MAILBOX), input_len)?;
        let outputs = chain(&hca.memory, get64(&slot, at::OUTPUT_MAILBOX), output_len)?;
        let mut input = slot[at::INPUT..][..IN_SLOT].to_vec();
        for mailbox in inputs {
            input.extend(hca.memory.read::<MAILBOX_DATA>(mailbox)?);
        }
        input.truncate(input_len);

        let mut output = vec![0; output_len.max(IN_SLOT)];
        let result = self.execute(hca, &input, &mut output);
        output[0] = status(hca, input.field(field!(nop_in.opcode)), result);

        let (first, rest) = output.split_at(IN_SLOT);
        for (mailbox, data) in outputs.into_iter().zip(rest.chunks(MAILBOX_DATA)) {
            hca.memory.write(mailbox, data)?;
        }
        smp::put(&mut slot, at::OUTPUT, first);
        slot[at::OWNER] = 0;
        hca.memory.hand_over(address, &slot)
    }

    fn execute(&mut self, hca: &mut Hca, input: &[u8], output: &mut [u8]) -> Result<(), Failure> {
        let (opcode, objects) = (input.field(field!(nop_in.opcode)), &mut self.objects);
        if verb(opcode).is_some_and(|verb| hca.refuses(verb)) {
            return Err(Failure::Refused);
        }
        if let Some(number) = objects.create(hca, &self.options, opcode, input)? {
            output.set_field(NUMBER, number);
            return Ok(());
        }
        let number = input.field(NUMBER);
        let group = input.bytes(field!(attach_to_mcg_in.multicast_gid));
        match opcode {
            // This firmware needs no pages of the host's, and has no statistics of the vport.
            ifc::MLX5_CMD_OP_ENABLE_HCA
            | ifc::MLX5_CMD_OP_DISABLE_HCA
            | ifc::MLX5_CMD_OP_SET_ISSI
            | ifc::MLX5_CMD_OP_SET_HCA_CAP
            | ifc::MLX5_CMD_OP_QUERY_PAGES
            | ifc::MLX5_CMD_OP_QUERY_ADAPTER
            | ifc::MLX5_CMD_OP_QUERY_VPORT_COUNTER
            | ifc::MLX5_CMD_OP_NOP => {}
            ifc::MLX5_CMD_OP_QUERY_ISSI => {
                output.set_field(field!(query_issi_out.supported_issi_dw0), 1 << 1);
            }
            ifc::MLX5_CMD_OP_QUERY_HCA_CAP => {
                let kind = input.field(field!(query_hca_cap_in.op_mod)) >> 1;
                self.options
                    .describe(kind, output.part_mut(field!(query_hca_cap_out.capability)))?;
            }
            ifc::MLX5_CMD_OP_INIT_HCA => hca.start(),
            ifc::MLX5_CMD_OP_TEARDOWN_HCA => std::mem::take(objects).tear_down(hca),
            ifc::MLX5_CMD_OP_ACCESS_REG => access_register(hca, input, output)?,
            ifc::MLX5_CMD_OP_MAD_IFC => ask_agent(hca, input, output)?,
            ifc::MLX5_CMD_OP_QUERY_Q_COUNTER => {
                let dropped = hca.ports[0].counted(Count::DropNoBuffer);
                output.set_field(field!(query_q_counter_out.out_of_buffer), dropped as u32);
            }
            ifc::MLX5_CMD_OP_ATTACH_TO_MCG => hca.attach(number, group)?,
            // The in-tree driver detaches from groups that it has only asked to join.
            ifc::MLX5_CMD_OP_DETACH_FROM_MCG => _ = hca.detach(number, group),
            ifc::MLX5_CMD_OP_MODIFY_CQ => events::modify_cq(&mut objects.events, input)?,
            ifc::MLX5_CMD_OP_RST2INIT_QP..=ifc::MLX5_CMD_OP_2RST_QP
            | ifc::MLX5_CMD_OP_INIT2INIT_QP => objects.modify_qp(hca, opcode, input)?,
            ifc::MLX5_CMD_OP_QUERY_QP => super::queues::query_qp(hca.qp(number)?, output),
            ifc::MLX5_CMD_OP_MODIFY_SQ => objects.modify_sq(hca, input)?,
            ifc::MLX5_CMD_OP_MODIFY_RQ => objects.rqs.get(number)?.modify(input)?,
            ifc::MLX5_CMD_OP_MODIFY_RMP => receive::modify_rmp(objects.rmps.get(number)?, input),
            ifc::MLX5_CMD_OP_QUERY_RMP => receive::query_rmp(objects.rmps.get(number)?, output),
            _ if objects.destroy(hca, opcode, number)? => {}
            _ => objects.steering.execute(opcode, input, output)?,
        }
        Ok(())
    }
}

impl Objects {
    /// Returns the number of the new object, unless `opcode` makes none.
    fn create(
        &mut self,
        hca: &mut Hca,
        options: &super::Options,
        opcode: u32,
        input: &[u8],
    ) -> Checked<Option<u32>> {
        Ok(Some(match opcode {
            ifc::MLX5_CMD_OP_ALLOC_UAR => self.uars.insert(()),
            ifc::MLX5_CMD_OP_ALLOC_PD => self.pds.insert(()),
            ifc::MLX5_CMD_OP_ALLOC_Q_COUNTER => self.q_counters.insert(()),
            ifc::MLX5_CMD_OP_ALLOC_TRANSPORT_DOMAIN
            | ifc::MLX5_CMD_OP_ALLOC_XRCD
            | ifc::MLX5_CMD_OP_CREATE_XRC_SRQ => self.others.insert(()),
            ifc::MLX5_CMD_OP_CREATE_MKEY => self.create_mkey(input),
            ifc::MLX5_CMD_OP_CREATE_EQ => events::create_eq(&mut self.events, input),
            ifc::MLX5_CMD_OP_CREATE_CQ => events::create_cq(&mut self.events, input),
            ifc::MLX5_CMD_OP_CREATE_QP => self.create_qp(hca, options, input),
            ifc::MLX5_CMD_OP_CREATE_SQ => self.create_sq(hca, input),
            ifc::MLX5_CMD_OP_CREATE_RQ => self.create_rq(input),
            ifc::MLX5_CMD_OP_CREATE_RMP => self.create_rmp(input),
            ifc::MLX5_CMD_OP_CREATE_TIS => self
                .tises
                .insert(input.field(field!(create_tis_in.ctx.underlay_qpn))),
            _ => return Ok(None),
        }?))
    }

    /// Says whether `opcode` destroys an object.
    fn destroy(&mut self, hca: &mut Hca, opcode: u32, number: u32) -> Checked<bool> {
        fn remove<T>(table: &mut Table<T>, number: u32, is_used: bool) -> Checked {
            require!(
                !is_used,
                ObjectInUse,
                "{number:#x} is destroyed while in use"
            );
            table.remove(number).map(drop)
        }

        let mut qps = self.qps.objects.values();
        match opcode {
            ifc::MLX5_CMD_OP_DEALLOC_UAR => remove(&mut self.uars, number, false),
            ifc::MLX5_CMD_OP_DEALLOC_Q_COUNTER => remove(&mut self.q_counters, number, false),
            ifc::MLX5_CMD_OP_DEALLOC_TRANSPORT_DOMAIN
            | ifc::MLX5_CMD_OP_DEALLOC_XRCD
            | ifc::MLX5_CMD_OP_DESTROY_XRC_SRQ => remove(&mut self.others, number, false),
            ifc::MLX5_CMD_OP_DEALLOC_PD => {
                remove(&mut self.pds, number, qps.any(|qp| qp.pd == number))
            }
            ifc::MLX5_CMD_OP_DESTROY_MKEY => remove(&mut self.mkeys, number, false),
            ifc::MLX5_CMD_OP_DESTROY_EQ => {
                let is_used = self.events.cqs.objects.values().any(|cq| cq.eqn == number);
                remove(&mut self.events.eqs, number, is_used)
            }
            ifc::MLX5_CMD_OP_DESTROY_CQ => {
                let is_used = qps.any(|qp| qp.uses_cq(number))
                    || self.rqs.objects.values().any(|rq| rq.cqn == number);
                remove(&mut self.events.cqs, number, is_used)
            }
            ifc::MLX5_CMD_OP_DESTROY_QP | ifc::MLX5_CMD_OP_DESTROY_SQ => {
                self.qps.remove(number).and_then(|_| hca.destroy_qp(number))
            }
            ifc::MLX5_CMD_OP_DESTROY_RQ => remove(&mut self.rqs, number, false),
            ifc::MLX5_CMD_OP_DESTROY_RMP => remove(
                &mut self.rmps,
                number,
                qps.any(|qp| qp.receives.uses_srq(number)),
            ),
            ifc::MLX5_CMD_OP_DESTROY_TIS => remove(&mut self.tises, number, false),
            _ => return Ok(false),
        }?;
        Ok(true)
    }

    fn tear_down(self, hca: &mut Hca) {
        let leaks = (self
            .qps
            .leaks()
            .chain(self.rqs.leaks())
            .chain(self.rmps.leaks()))
        .chain(self.events.cqs.leaks())
        .chain(self.mkeys.leaks())
        .chain(self.pds.leaks());
        leaks.for_each(|leak| hca.violate(leak));
        hca.stop();
    }
}

fn access_register(hca: &mut Hca, input: &[u8], output: &mut [u8]) -> Checked {
    const PCAP: u32 = 0x5001;
    const PMTU: u32 = 0x5003;
    const PPCNT: u32 = 0x5008;
    const NODE_DESCRIPTION: u32 = 0x6001;
    const HOST_ENDIANNESS: u32 = 0x7004;
    const MTU: u32 = 4096;

    let data = field!(access_register_in.register_data);
    let writes = !input.flag(field!(access_register_in.op_mod));
    let answer = output.part_mut(field!(access_register_out.register_data));
    match (input.field(field!(access_register_in.register_id)), writes) {
        (PCAP, true) => {
            let mask = input
                .part(data)
                .bytes(field!(pcap_reg.port_capability_mask));
            let mask = u32::from_be_bytes(mask);
            hca.ports[0].agent.info.change_capabilities(mask, !mask);
        }
        (NODE_DESCRIPTION, true) => hca.description = input.bytes(data),
        (PMTU, _) => {
            answer.set_field(field!(pmtu_reg.max_mtu), MTU);
            answer.set_field(field!(pmtu_reg.oper_mtu), MTU);
        }
        (PPCNT | HOST_ENDIANNESS, _) => {}
        (register, _) => return Err(violation!(UnknownCommand, "register {register:#x}")),
    }
    Ok(())
}

fn ask_agent(hca: &mut Hca, input: &[u8], output: &mut [u8]) -> Checked {
    let port = input.field(field!(mad_ifc_in.port));
    require!(port == 1, BadCommand, "a MAD for port {port}");
    let reply = hca.process_mad(0, &input.bytes(field!(mad_ifc_in.mad)));
    output.set_bytes(field!(mad_ifc_out.response_mad_packet), &reply);
    Ok(())
}
