// SPDX-License-Identifier: GPL-2.0

//! As much of a driver as the tests need. Its clock moves only when they say so.

use connectx::{
    control,
    fabric::{Card, Fabric, Hca},
    field,
    mlx5::{
        ifc::{self, Bits, Field},
        Mlx5,
    },
};
use std::time::{Duration, Instant};
use subnet::{
    port_info::PortState,
    smp::{get16, get32, put},
};
use vm_memory::MmapRegion;

pub const PAGE: u64 = 4096;
pub const MEMORY: u64 = 1024 * PAGE;
pub const LID: u16 = 7;
pub const QKEY: u32 = 0xb1b;
/// Each work queue has 2 to this power of entries.
pub const LOG_QUEUE: u32 = 3;

pub const SEND: u8 = 0x0a;
pub const LSO: u8 = 0x0e;

/// The syndromes of CQEs.
pub mod syndrome {
    pub const OK: u8 = 0;
    pub const LENGTH: u8 = 0x01;
    pub const OPERATION: u8 = 0x02;
    pub const PROTECTION: u8 = 0x04;
    pub const FLUSHED: u8 = 0x05;
    pub const REMOTE_INVALID: u8 = 0x12;
    pub const RETRIES: u8 = 0x15;
    pub const RNR_RETRIES: u8 = 0x16;
}

/// A queue of 64-byte entries that the card fills.
#[derive(Default)]
pub struct Ring {
    pub number: u32,
    address: u64,
    record: u64,
    log_size: u32,
    pub consumed: u32,
}

pub struct Qp {
    pub number: u32,
    /// Both its queues complete here.
    pub cq: Ring,
    /// Its receive queue, and from the next page its send queue.
    buffer: u64,
    pub record: u64,
    receives: u32,
    pub blocks: u32,
}

pub struct Rig {
    pub fabric: Fabric,
    name: &'static str,
    now: Instant,
    next_page: u64,
    pub uar: u32,
    pub pd: u32,
    pub lkey: u32,
    /// It takes every kind of event but commands'.
    pub eq: Ring,
}

impl Rig {
    /// A card of either kind, with memory, that no driver has touched.
    pub fn bare(name: &'static str, card: Box<dyn Card>) -> Self {
        let mut fabric = Fabric::default();
        fabric.add(name, card).unwrap();
        let mut rig = Self {
            fabric,
            name,
            now: Instant::now(),
            next_page: 4 * PAGE,
            uar: 0,
            pd: 0,
            lkey: 0,
            eq: Ring::default(),
        };
        rig.hca().memory.map(
            0,
            MmapRegion::new(MEMORY as usize).unwrap().into(),
            0..MEMORY as usize,
            true,
        );
        rig
    }

    pub fn activate_port(&mut self) {
        let info = &mut self.hca().ports[0].agent.info;
        let mut data = info.get(1);
        put(&mut data, 16, &LID.to_be_bytes());
        data[33] = 0;
        assert!(info.set(&data).is_ok());
        info.set_state(PortState::Active);
    }

    /// A ConnectX-5 that is ready for queues.
    pub fn new() -> Self {
        let mut rig = Self::bare("mlx5_0", Box::<Mlx5>::default());
        rig.write(0x14, &0u32.to_be_bytes());
        rig.make(ifc::MLX5_CMD_OP_INIT_HCA, &[]);
        rig.activate_port();
        rig.uar = rig.make(ifc::MLX5_CMD_OP_ALLOC_UAR, &[]);
        rig.pd = rig.make(ifc::MLX5_CMD_OP_ALLOC_PD, &[]);
        rig.lkey = rig.mkey(rig.pd, true);
        let address = rig.pages(1);
        let number = rig.make(
            ifc::MLX5_CMD_OP_CREATE_EQ,
            &[
                (field!(create_eq_in.eq_context_entry.log_eq_size), 4),
                (field!(create_eq_in.event_bitmask), !(1 << 0x0a)),
                (field!(create_eq_in.pas), address),
            ],
        );
        rig.eq = rig.ring(number, address, 0, 4);
        rig
    }

    pub fn hca(&mut self) -> &mut Hca {
        &mut self.fabric.adapters[0].hca
    }

    pub fn pages(&mut self, count: u64) -> u64 {
        self.next_page += count * PAGE;
        self.next_page - count * PAGE
    }

    pub fn store(&mut self, address: u64, bytes: &[u8]) {
        self.hca().memory.write(address, bytes).unwrap();
    }

    pub fn load(&mut self, address: u64, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        self.hca().memory.read_into(address, &mut bytes).unwrap();
        bytes
    }

    pub fn wait(&mut self, microseconds: u64) {
        self.now += Duration::from_micros(microseconds);
        self.fabric.run(self.now);
    }

    pub fn write(&mut self, offset: usize, data: &[u8]) {
        self.fabric.adapters[0].write(0, offset, data);
        self.wait(0);
    }

    pub fn ring_doorbell(&mut self, offset: usize, words: &[u32]) {
        let data: Vec<_> = words.iter().flat_map(|word| word.to_be_bytes()).collect();
        self.write(self.uar as usize * PAGE as usize + offset, &data);
    }

    pub fn set(&mut self, file: &str, value: &str) {
        control::write(&mut self.fabric, &format!("{}/{file}", self.name), value).unwrap();
        self.wait(0);
    }

    pub fn counted(&self, file: &str, name: &str) -> u64 {
        let text = control::read(&self.fabric, &format!("{}/{file}", self.name)).unwrap();
        let mut lines = text.lines().filter_map(|line| line.split_once(' '));
        lines
            .find(|line| line.0 == name)
            .unwrap()
            .1
            .parse()
            .unwrap()
    }

    /// The card must have counted `count` violations, all of that kind.
    #[track_caller]
    pub fn expect_violations(&self, name: &str, count: u64) {
        assert_eq!(
            [name, "total"].map(|it| self.counted("violations", it)),
            [count; 2]
        );
    }

    /// Returns the status, and the number of the new object. A field that is a list, or has more than
    /// 32 bits, gets its value as 64 bits. A list of pages also gets the page after that.
    pub fn command(&mut self, opcode: u32, fields: &[(Field, u64)]) -> (u8, u32) {
        let mut input = vec![0; 16 + 512];
        input.set_field(field!(nop_in.opcode), opcode);
        for &(field, value) in fields {
            match field.width() {
                0 => input.set_bytes(
                    field,
                    [value, value + PAGE].map(u64::to_be_bytes).as_flattened(),
                ),
                1..=32 => input.set_field(field, value as u32),
                _ => input.set_bytes(field, &value.to_be_bytes()),
            }
        }
        let mut slot = [0; 64];
        put(&mut slot, 4, &(input.len() as u32).to_be_bytes());
        put(&mut slot, 8, &PAGE.to_be_bytes());
        put(&mut slot, 16, &input[..16]);
        put(&mut slot, 56, &16u32.to_be_bytes());
        slot[63] = 1;
        self.store(PAGE, &input[16..]);
        self.store(0, &slot);
        self.write(0x18, &1u32.to_be_bytes());
        let slot = self.load(0, 64);
        (
            if slot[63] == 0 { slot[32] } else { u8::MAX },
            get32(&slot, 40),
        )
    }

    #[track_caller]
    pub fn make(&mut self, opcode: u32, fields: &[(Field, u64)]) -> u32 {
        let (status, number) = self.command(opcode, fields);
        assert_eq!(status, 0, "command {opcode:#x}");
        number
    }

    /// Returns the status of a command that takes only an object's number.
    pub fn on(&mut self, opcode: u32, number: u32) -> u8 {
        self.command(opcode, &[(field!(destroy_qp_in.qpn), number.into())])
            .0
    }

    pub fn mkey(&mut self, pd: u32, is_writable: bool) -> u32 {
        let fields = [
            (field!(create_mkey_in.memory_key_mkey_entry.pd), pd.into()),
            (field!(create_mkey_in.memory_key_mkey_entry.length64), 1),
            (
                field!(create_mkey_in.memory_key_mkey_entry.lw),
                is_writable.into(),
            ),
            (field!(create_mkey_in.memory_key_mkey_entry.mkey_7_0), 0x55),
        ];
        (self.make(ifc::MLX5_CMD_OP_CREATE_MKEY, &fields) << 8) | 0x55
    }

    fn ring(&mut self, number: u32, address: u64, record: u64, log_size: u32) -> Ring {
        self.store(address, &[1; PAGE as usize]);
        Ring {
            number,
            address,
            record,
            log_size,
            consumed: 0,
        }
    }

    pub fn cq(&mut self, log_size: u32) -> Ring {
        let (address, record) = (self.pages(1), self.pages(1));
        let fields = [
            (field!(create_cq_in.cq_context.log_cq_size), log_size.into()),
            (
                field!(create_cq_in.cq_context.c_eqn_or_apu_element),
                self.eq.number.into(),
            ),
            (field!(create_cq_in.cq_context.dbr_addr), record),
            (field!(create_cq_in.pas), address),
        ];
        let number = self.make(ifc::MLX5_CMD_OP_CREATE_CQ, &fields);
        self.ring(number, address, record, log_size)
    }

    /// Takes all that is new.
    pub fn poll(&mut self, ring: &mut Ring) -> Vec<Vec<u8>> {
        let mut entries = Vec::new();
        loop {
            let index = ring.consumed % (1 << ring.log_size);
            let entry = self.load(ring.address + 64 * u64::from(index), 64);
            if u32::from(entry[63] & 1) != (ring.consumed >> ring.log_size) & 1 {
                return entries;
            }
            entries.push(entry);
            ring.consumed += 1;
            match ring.record {
                0 => self.ring_doorbell(0x48, &[(ring.number << 24) | ring.consumed]),
                record => self.store(record, &ring.consumed.to_be_bytes()),
            }
        }
    }

    pub fn syndromes(&mut self, qp: &mut Qp) -> Vec<u8> {
        self.poll(&mut qp.cq)
            .iter()
            .map(|entry| entry[55])
            .collect()
    }

    /// The kind of each new event, and its object.
    pub fn events(&mut self) -> Vec<(u8, u32)> {
        let mut eq = std::mem::take(&mut self.eq);
        let entries = self.poll(&mut eq);
        self.eq = eq;
        entries
            .iter()
            .map(|entry| (entry[1], get32(entry, 56)))
            .collect()
    }

    /// A QP in RESET, whose receives have one entry.
    pub fn qp(&mut self, service: u32, cq: Ring, more: &[(Field, u64)]) -> Qp {
        let (buffer, record) = (self.pages(2), self.pages(1));
        let fields = [
            (field!(create_qp_in.qpc.st), service.into()),
            (field!(create_qp_in.qpc.pd), self.pd.into()),
            (field!(create_qp_in.qpc.uar_page), self.uar.into()),
            (field!(create_qp_in.qpc.cqn_snd), cq.number.into()),
            (field!(create_qp_in.qpc.cqn_rcv), cq.number.into()),
            (field!(create_qp_in.qpc.log_rq_size), 8),
            (field!(create_qp_in.qpc.log_sq_size), LOG_QUEUE.into()),
            (field!(create_qp_in.qpc.dbr_addr), record),
            (field!(create_qp_in.pas), buffer),
        ];
        let number = self.make(ifc::MLX5_CMD_OP_CREATE_QP, &[&fields, more].concat());
        Qp {
            number,
            cq,
            buffer,
            record,
            receives: 0,
            blocks: 0,
        }
    }

    /// Takes a QP through its first `steps` transitions: three reach RTS. It retries twice, after
    /// 1,049 µs without an answer or 240 µs without a buffer.
    pub fn start(&mut self, qp: &Qp, peer: &Qp, steps: usize) {
        let fields = [
            (field!(rst2init_qp_in.qpn), qp.number.into()),
            (
                field!(rst2init_qp_in.qpc.primary_address_path.vhca_port_num),
                1,
            ),
            (
                field!(rst2init_qp_in.qpc.primary_address_path.rlid),
                LID.into(),
            ),
            (
                field!(rst2init_qp_in.qpc.primary_address_path.ack_timeout),
                8,
            ),
            (field!(rst2init_qp_in.qpc.q_key), QKEY.into()),
            (field!(rst2init_qp_in.qpc.mtu), 1),
            (field!(rst2init_qp_in.qpc.remote_qpn), peer.number.into()),
            (field!(rst2init_qp_in.qpc.next_send_psn), 0xff_fffe),
            (field!(rst2init_qp_in.qpc.next_rcv_psn), 0xff_fffe),
            (field!(rst2init_qp_in.qpc.retry_count), 2),
            (field!(rst2init_qp_in.qpc.rnr_retry), 2),
            (field!(rst2init_qp_in.qpc.min_rnr_nak), 9),
        ];
        for opcode in (ifc::MLX5_CMD_OP_RST2INIT_QP..).take(steps) {
            self.make(opcode, &fields);
        }
    }

    pub fn pair(&mut self, service: u32, more: &[(Field, u64)]) -> (Qp, Qp) {
        let [one, other] = [(); 2].map(|()| {
            let cq = self.cq(4);
            self.qp(service, cq, more)
        });
        self.start(&one, &other, 3);
        self.start(&other, &one, 3);
        (one, other)
    }

    pub fn connected(&mut self) -> (Qp, Qp) {
        self.pair(ifc::MLX5_QPC_ST_RC, &[])
    }

    /// An entry for new memory that holds `bytes`.
    pub fn entry(&mut self, bytes: &[u8]) -> Vec<u8> {
        let address = self.pages((bytes.len() as u64).div_ceil(PAGE));
        self.store(address, bytes);
        entry(bytes.len() as u32, self.lkey, address)
    }

    pub fn post_receive(&mut self, qp: &mut Qp, entry: &[u8]) {
        self.store(qp.buffer + 16 * u64::from(qp.receives), entry);
        qp.receives += 1;
        self.store(qp.record, &qp.receives.to_be_bytes());
    }

    /// Posts a receive of `len` bytes, and returns its address.
    pub fn buffer(&mut self, qp: &mut Qp, len: usize) -> u64 {
        let address = self.next_page;
        let entry = self.entry(&vec![0; len]);
        self.post_receive(qp, &entry);
        address
    }

    /// Posts a signalled WQE with these `segments` after its first, and rings the doorbell.
    pub fn post(&mut self, qp: &mut Qp, opcode: u8, segments: &[u8]) {
        let count = 1 + segments.len().div_ceil(16) as u32;
        let control = [
            (qp.blocks << 8) | u32::from(opcode),
            (qp.number << 8) | count,
            8,
            0,
        ];
        let wqe = [control.map(u32::to_be_bytes).as_flattened(), segments].concat();
        for block in wqe.chunks(64) {
            self.store(
                qp.buffer + PAGE + 64 * u64::from(qp.blocks % (1 << LOG_QUEUE)),
                block,
            );
            qp.blocks += 1;
        }
        self.announce(qp);
    }

    pub fn announce(&mut self, qp: &Qp) {
        self.store(qp.record + 4, &qp.blocks.to_be_bytes());
        self.ring_doorbell(0x800, &[0, qp.number << 8]);
    }

    pub fn send(&mut self, qp: &mut Qp, bytes: &[u8]) {
        let entry = self.entry(bytes);
        self.post(qp, SEND, &entry);
    }
}

pub fn entry(len: u32, lkey: u32, address: u64) -> Vec<u8> {
    [
        &len.to_be_bytes()[..],
        &lkey.to_be_bytes(),
        &address.to_be_bytes(),
    ]
    .concat()
}

pub fn address(to: &Qp, qkey: u32) -> Vec<u8> {
    let mut segment = vec![0; 48];
    put(&mut segment, 0, &qkey.to_be_bytes());
    put(&mut segment, 8, &to.number.to_be_bytes());
    put(&mut segment, 14, &LID.to_be_bytes());
    segment
}

/// The Ethernet segment that asks for checksums, and has `headers` inline.
pub fn offloads(mss: u16, headers: &[u8]) -> Vec<u8> {
    let mut segment = vec![0; (30 + headers.len()).next_multiple_of(16)];
    segment[20] = 0xc0;
    put(&mut segment, 22, &mss.to_be_bytes());
    put(&mut segment, 28, &(headers.len() as u16).to_be_bytes());
    put(&mut segment, 30, headers);
    segment
}

/// The length and the WQE that a CQE names.
pub fn summary(cqe: &[u8]) -> (u32, u16) {
    (get32(cqe, 44), get16(cqe, 60))
}
