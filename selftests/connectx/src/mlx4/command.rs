// SPDX-License-Identifier: GPL-2.0

//! The host command register (HCR), and the commands that concern the whole card.

use super::{capabilities, events, qp, receive, Mlx4, Objects, NUMBERS_END, PAGE};
use crate::{
    fabric::Hca,
    firmware::{get64, status, Failure},
    require, violation,
    violation::Checked,
};
use subnet::{
    faults::Verb,
    smp::{get16, get32, put},
};

pub const HCR_LEN: usize = 28;

/// Offsets in the HCR.
mod at {
    pub const INPUT: usize = 0;
    pub const MODIFIER: usize = 8;
    pub const OUTPUT: usize = 12;
    pub const TOKEN: usize = 20;
    pub const CONTROL: usize = 24;
}

/// In the control word: the command is the firmware's, and its end is to raise an event.
const GO: u32 = 1 << 23;
const WANTS_EVENT: u32 = 1 << 22;

pub mod opcode {
    pub const QUERY_DEV_CAP: u16 = 0x03;
    pub const QUERY_FW: u16 = 0x04;
    pub const QUERY_ADAPTER: u16 = 0x06;
    pub const INIT_HCA: u16 = 0x07;
    pub const CLOSE_HCA: u16 = 0x08;
    pub const INIT_PORT: u16 = 0x09;
    pub const CLOSE_PORT: u16 = 0x0a;
    pub const QUERY_HCA: u16 = 0x0b;
    pub const SET_PORT: u16 = 0x0c;
    pub const MAP_EQ: u16 = 0x12;
    pub const SW2HW_EQ: u16 = 0x13;
    pub const HW2SW_EQ: u16 = 0x14;
    pub const SW2HW_CQ: u16 = 0x16;
    pub const HW2SW_CQ: u16 = 0x17;
    pub const RST2INIT_QP: u16 = 0x19;
    pub const INIT2RTR_QP: u16 = 0x1a;
    pub const RTR2RTS_QP: u16 = 0x1b;
    pub const RTS2RTS_QP: u16 = 0x1c;
    pub const SQERR2RTS_QP: u16 = 0x1d;
    pub const TO_ERR_QP: u16 = 0x1e;
    pub const TO_RST_QP: u16 = 0x21;
    pub const QUERY_QP: u16 = 0x22;
    pub const CONF_SPECIAL_QP: u16 = 0x23;
    pub const MAD_IFC: u16 = 0x24;
    pub const READ_MCG: u16 = 0x25;
    pub const WRITE_MCG: u16 = 0x26;
    pub const MGID_HASH: u16 = 0x27;
    pub const MODIFY_CQ: u16 = 0x2c;
    pub const INIT2INIT_QP: u16 = 0x2d;
    pub const SYNC_TPT: u16 = 0x2f;
    pub const DIAG_RPRT: u16 = 0x30;
    pub const NOP: u16 = 0x31;
    pub const MOD_STAT_CFG: u16 = 0x34;
    pub const SW2HW_SRQ: u16 = 0x35;
    pub const HW2SW_SRQ: u16 = 0x36;
    pub const QUERY_SRQ: u16 = 0x37;
    pub const ARM_SRQ: u16 = 0x40;
    pub const QUERY_PORT: u16 = 0x43;
    pub const SET_NODE: u16 = 0x5a;
    pub const RUN_FW: u16 = 0xff6;
    pub const UNMAP_ICM: u16 = 0xff9;
    pub const MAP_ICM: u16 = 0xffa;
    pub const UNMAP_ICM_AUX: u16 = 0xffb;
    pub const MAP_ICM_AUX: u16 = 0xffc;
    pub const SET_ICM_SIZE: u16 = 0xffd;
    pub const UNMAP_FA: u16 = 0xffe;
    pub const MAP_FA: u16 = 0xfff;
}

struct Command {
    opcode: u16,
    variant: u8,
    modifier: u32,
    /// Each is a value or the address of a mailbox, as the opcode has it.
    input: u64,
    output: u64,
}

impl Command {
    fn mailbox(&self, hca: &Hca) -> Checked<[u8; PAGE]> {
        hca.memory.read(self.input)
    }

    /// Fills the output mailbox, which is all zeros but for what `fill` puts there.
    fn answer(&self, hca: &Hca, fill: impl FnOnce(&mut [u8])) -> Checked {
        let mut answer = [0; PAGE];
        fill(&mut answer);
        hca.memory.write(self.output, &answer)
    }

    /// The index of the port that the modifier names.
    fn port(&self, hca: &Hca) -> Checked<usize> {
        let port = self.modifier as usize & 0xff;
        require!(
            (1..=hca.fitted_ports).contains(&port),
            BadCommand,
            "there is no port {port}"
        );
        Ok(port - 1)
    }
}

/// The verb for which a test can have a command refused. The firmware first hears of a QP when that
/// leaves RESET.
fn verb(opcode: u16) -> Option<Verb> {
    Some(match opcode {
        opcode::SW2HW_CQ => Verb::CreateCq,
        opcode::MODIFY_CQ => Verb::ModifyCq,
        opcode::SW2HW_SRQ => Verb::CreateSrq,
        opcode::ARM_SRQ => Verb::ModifySrq,
        opcode::RST2INIT_QP => Verb::CreateQp,
        opcode::INIT2RTR_QP..=opcode::TO_ERR_QP => Verb::ModifyQp,
        _ => return None,
    })
}

impl Mlx4 {
    /// Carries out the command in the HCR. The toggle bit stays as the driver has written it.
    pub(super) fn run_command(&mut self, hca: &mut Hca) -> Checked {
        let control = get32(&self.hcr, at::CONTROL);
        require!(control & GO != 0, BadDoorbell, "a command lacks the go bit");
        if self.has_crashed {
            // It takes a command and never ends it. With the go bit left set, the driver's next one
            // would spin on that for seconds, which are hours by a clock that counts instructions.
            if control & WANTS_EVENT != 0 {
                put(&mut self.hcr, at::CONTROL, &(control & !GO).to_be_bytes());
            }
            return Ok(());
        }
        let mut command = Command {
            opcode: control as u16 & 0xfff,
            variant: (control >> 12) as u8 & 0xf,
            modifier: get32(&self.hcr, at::MODIFIER),
            input: get64(&self.hcr, at::INPUT),
            output: get64(&self.hcr, at::OUTPUT),
        };
        let result = self.execute(hca, &mut command);
        let status = status(hca, command.opcode.into(), result);
        put(&mut self.hcr, at::OUTPUT, &command.output.to_be_bytes());
        put(&mut self.hcr, at::CONTROL, &(control & !GO).to_be_bytes());
        self.hcr[at::CONTROL] = status;
        if control & WANTS_EVENT == 0 {
            return Ok(());
        }
        let token = get16(&self.hcr, at::TOKEN);
        events::report_command(&mut self.objects.events, hca, token, status, command.output)
    }

    fn execute(&mut self, hca: &mut Hca, command: &mut Command) -> Result<(), Failure> {
        if verb(command.opcode).is_some_and(|verb| hca.refuses(verb)) {
            return Err(Failure::Refused);
        }
        match command.opcode {
            // This firmware keeps nothing in the pages that it asks for.
            opcode::MAP_FA
            | opcode::UNMAP_FA
            | opcode::MAP_ICM_AUX
            | opcode::UNMAP_ICM_AUX
            | opcode::RUN_FW
            | opcode::SYNC_TPT
            | opcode::NOP => {}
            opcode::MOD_STAT_CFG if command.variant == 0 => {}
            opcode::MOD_STAT_CFG
            | opcode::QUERY_HCA
            | opcode::QUERY_ADAPTER
            | opcode::DIAG_RPRT => command.answer(hca, |_| {})?,
            opcode::QUERY_FW => command.answer(hca, capabilities::describe_firmware)?,
            opcode::QUERY_DEV_CAP => command.answer(hca, |answer| self.options.describe(answer))?,
            opcode::QUERY_PORT => command.answer(hca, capabilities::describe_port)?,
            opcode::SET_ICM_SIZE => command.output = 1,
            opcode::MAP_ICM => self.icm.map(&command.mailbox(hca)?, command.modifier),
            opcode::UNMAP_ICM => self.icm.unmap(command.input, command.modifier),
            opcode::INIT_HCA => self.start(hca, &command.mailbox(hca)?)?,
            opcode::CLOSE_HCA => std::mem::take(&mut self.objects).tear_down(hca),
            _ if !hca.is_running() => {
                return Err(violation!(BadCommand, "it comes before INIT_HCA").into())
            }
            opcode::INIT_PORT | opcode::CLOSE_PORT => {
                let port = command.port(hca)?;
                hca.ports[port].is_open = command.opcode == opcode::INIT_PORT;
            }
            opcode::SET_PORT => {
                let (port, mask) = (command.port(hca)?, get32(&command.mailbox(hca)?, 4));
                hca.ports[port].agent.info.change_capabilities(mask, !mask);
            }
            opcode::SET_NODE => hca.description = hca.memory.read(command.input)?,
            opcode::MAD_IFC => {
                let reply = hca.process_mad(command.port(hca)?, &hca.memory.read(command.input)?);
                hca.memory.write(command.output, &reply)?;
            }
            _ => self.execute_on_object(hca, command)?,
        }
        Ok(())
    }

    fn execute_on_object(&mut self, hca: &mut Hca, command: &mut Command) -> Result<(), Failure> {
        const MODERATION: u8 = 1;
        const UNMAPS: u32 = 1 << 31;

        let (objects, icm, number) = (&mut self.objects, &self.icm, command.modifier % NUMBERS_END);
        let mut qps = objects.qps.objects.values();
        let is_used = match command.opcode {
            opcode::HW2SW_EQ => objects
                .events
                .cqs
                .objects
                .values()
                .any(|cq| cq.eqn == number),
            opcode::HW2SW_CQ => qps.any(|qp| qp.uses_cq(number)),
            opcode::HW2SW_SRQ => qps.any(|qp| qp.receives.uses_srq(number)),
            _ => false,
        };
        require!(
            !is_used,
            ObjectInUse,
            "{number:#x} is destroyed while in use"
        );
        match command.opcode {
            opcode::SW2HW_EQ => objects
                .events
                .eqs
                .put(number, events::create_eq(hca, icm, &command.mailbox(hca)?)?)?,
            opcode::MAP_EQ => {
                let kinds = &mut objects.events.eqs.get(number)?.kinds;
                *kinds = if command.modifier & UNMAPS == 0 {
                    command.input
                } else {
                    0
                };
            }
            opcode::HW2SW_EQ => _ = objects.events.eqs.remove(number)?,
            opcode::SW2HW_CQ => {
                let cq = events::create_cq(&mut objects.events, hca, icm, &command.mailbox(hca)?)?;
                objects.events.cqs.put(number, cq)?;
            }
            opcode::MODIFY_CQ if command.variant == MODERATION => {
                events::moderate(objects.events.cqs.get(number)?, &command.mailbox(hca)?);
            }
            opcode::HW2SW_CQ => _ = objects.events.cqs.remove(number)?,
            opcode::SW2HW_SRQ => objects.srqs.put(
                number,
                receive::create_srq(hca, icm, &command.mailbox(hca)?)?,
            )?,
            opcode::ARM_SRQ => objects.srqs.get(number)?.limit = command.input as u16 as usize,
            opcode::QUERY_SRQ => {
                let srq = objects.srqs.get(number)?;
                command.answer(hca, |answer| receive::query_srq(srq, answer))?;
            }
            opcode::HW2SW_SRQ => _ = objects.srqs.remove(number)?,
            opcode::CONF_SPECIAL_QP => objects.special_qps = number,
            opcode::TO_RST_QP => objects.reset_qp(hca, number)?,
            opcode::RST2INIT_QP..=opcode::TO_ERR_QP | opcode::INIT2INIT_QP => {
                let input = command.mailbox(hca)?;
                objects.modify_qp(hca, icm, command.opcode, number, &input)?;
            }
            opcode::QUERY_QP => {
                command.answer(hca, |answer| qp::query(hca.qps.get(&number), answer))?
            }
            opcode::MGID_HASH => {
                command.output = objects.groups.hash(&command.mailbox(hca)?).into()
            }
            opcode::READ_MCG => {
                command.answer(hca, |answer| put(answer, 0, objects.groups.read(number)))?
            }
            opcode::WRITE_MCG => objects.groups.write(hca, number, &command.mailbox(hca)?)?,
            _ => return Err(violation!(UnknownCommand, "variant {}", command.variant).into()),
        }
        Ok(())
    }

    /// Carries out INIT_HCA. A link stays down until INIT_PORT.
    fn start(&mut self, hca: &mut Hca, input: &[u8]) -> Checked {
        const FLAGS: usize = 0x14;
        const IPOIB_CSUM: u32 = 1 << 3;
        const ENTRY_SIZES: usize = 0x58;
        const BOTH_OF_64_BYTES: u32 = 3 << 29;
        const LOG_GROUP_ENTRY: usize = 0xd3;
        const LOG_GROUP_BUCKETS: usize = 0xd7;
        const MTT_BASE: usize = 0x100;

        let has_long_entries = get32(input, ENTRY_SIZES) & BOTH_OF_64_BYTES == BOTH_OF_64_BYTES;
        require!(has_long_entries, UnknownCommand, "EQEs or CQEs of 32 bytes");
        let (log_entry, log_buckets) = (input[LOG_GROUP_ENTRY], input[LOG_GROUP_BUCKETS]);
        require!(
            (6..=12).contains(&log_entry) && log_buckets <= 16,
            BadCommand,
            "the table of groups"
        );
        self.objects.groups.entry_len = 1 << log_entry;
        self.objects.groups.buckets = 1 << log_buckets;
        self.objects.verifies_checksums = get32(input, FLAGS) & IPOIB_CSUM != 0;
        self.icm.mtt_base = get64(input, MTT_BASE);
        hca.fitted_ports = self.options.ports();
        hca.ports.iter_mut().for_each(|port| port.is_open = false);
        hca.start();
        Ok(())
    }
}

impl Objects {
    fn tear_down(self, hca: &mut Hca) {
        let leaks = (self.qps.leaks().chain(self.srqs.leaks())).chain(self.events.cqs.leaks());
        leaks.for_each(|leak| hca.violate(leak));
        hca.stop();
    }
}
