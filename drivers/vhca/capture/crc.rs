// SPDX-License-Identifier: GPL-2.0

//! The two CRCs that end a packet (InfiniBand specification, volume 1, section 7.8).

/// A CRC that starts at all ones, takes each byte's lowest bit first, and is inverted at the end.
pub(super) struct Crc {
    ones: u32,
    steps: [u32; 256],
}

pub(super) static INVARIANT: Crc = Crc::new(0x04c1_1db7, 32);
pub(super) static VARIANT: Crc = Crc::new(0x100b, 16);

impl Crc {
    const fn new(polynomial: u32, width: u32) -> Self {
        let reversed = polynomial.reverse_bits() >> (32 - width);
        let mut steps = [0; 256];
        let mut byte = 0;
        while byte < steps.len() {
            let (mut value, mut bit) = (byte as u32, 0);
            while bit < 8 {
                value = (value >> 1) ^ ((value & 1) * reversed);
                bit += 1;
            }
            steps[byte] = value;
            byte += 1;
        }
        let ones = u32::MAX >> (32 - width);
        Self { ones, steps }
    }

    /// That of `parts` one after another. Its lowest byte is sent first.
    pub(super) fn of(&self, parts: &[&[u8]]) -> u32 {
        let step = |crc: u32, byte: &u8| self.steps[usize::from(crc as u8 ^ byte)] ^ (crc >> 8);
        (parts.iter()).fold(self.ones, |crc, part| part.iter().fold(crc, step)) ^ self.ones
    }
}
