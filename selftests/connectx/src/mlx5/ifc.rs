// SPDX-License-Identifier: GPL-2.0

//! The layouts of `mlx5_ifc.h`, in which each `u8` stands for one bit, the highest first.

use crate::host::Pages;

#[allow(warnings, unsafe_code, clippy::all)]
mod generated {
    include!(concat!(env!("OUT_DIR"), "/ifc.rs"));
}

pub use generated::*;

/// A field's place, in bits.
#[derive(Clone, Copy)]
pub struct Field {
    offset: usize,
    width: usize,
}

impl Field {
    /// The closure is only there to name the field's type.
    pub const fn new<S, F>(offset: usize, _: fn(&S) -> &F) -> Self {
        Self {
            offset,
            width: size_of::<F>(),
        }
    }

    pub fn width(self) -> usize {
        self.width
    }

    /// The offset of its word in bytes, and its shift and mask there. It has at most 32 bits.
    fn in_word(self) -> (usize, usize, u32) {
        (
            self.offset / 32 * 4,
            32 - self.offset % 32 - self.width,
            u32::MAX >> (32 - self.width),
        )
    }
}

/// Names a [`Field`] as the drivers' `MLX5_GET` does, such as `field!(qpc.state)`.
#[macro_export]
macro_rules! field {
    ($layout:ident $(. $name:ident)+) => {
        $crate::mlx5::ifc::Field::new(
            std::mem::offset_of!($crate::mlx5::ifc::$layout, $($name).+),
            |layout: &$crate::mlx5::ifc::$layout| &layout.$($name).+,
        )
    };
}

/// The size of a layout in bytes.
pub const fn len<S>() -> usize {
    size_of::<S>() / 8
}

/// A field beyond the end reads as zero, and is not written.
pub trait Bits {
    fn field(&self, field: Field) -> u32;
    fn set_field(&mut self, field: Field, value: u32);
    /// The bytes from a field's start on.
    fn part(&self, field: Field) -> &[u8];
    fn part_mut(&mut self, field: Field) -> &mut [u8];

    fn flag(&self, field: Field) -> bool {
        self.field(field) != 0
    }

    fn bytes<const N: usize>(&self, field: Field) -> [u8; N] {
        self.part(field).first_chunk().copied().unwrap_or([0; N])
    }

    fn set_bytes(&mut self, field: Field, bytes: &[u8]) {
        self.part_mut(field)
            .iter_mut()
            .zip(bytes)
            .for_each(|(to, from)| *to = *from);
    }

    fn long(&self, field: Field) -> u64 {
        u64::from_be_bytes(self.bytes(field))
    }

    /// The list of pages that starts at `list`, of 4 KiB shifted by `log_size`.
    fn pages(&self, list: Field, log_size: u32) -> Pages {
        let entries = self
            .part(list)
            .chunks_exact(8)
            .filter_map(|entry| entry.try_into().ok());
        Pages {
            addresses: entries.map(u64::from_be_bytes).collect(),
            log_size: 12 + log_size,
        }
    }
}

impl Bits for [u8] {
    fn field(&self, field: Field) -> u32 {
        let (at, shift, mask) = field.in_word();
        self.get(at..at + 4)
            .map_or(0, |word| (subnet::smp::get32(word, 0) >> shift) & mask)
    }

    fn set_field(&mut self, field: Field, value: u32) {
        let (at, shift, mask) = field.in_word();
        if let Some(word) = self.get_mut(at..at + 4) {
            let others = subnet::smp::get32(word, 0) & !(mask << shift);
            word.copy_from_slice(&(others | ((value & mask) << shift)).to_be_bytes());
        }
    }

    fn part(&self, field: Field) -> &[u8] {
        self.get(field.offset / 8..).unwrap_or_default()
    }

    fn part_mut(&mut self, field: Field) -> &mut [u8] {
        self.get_mut(field.offset / 8..).unwrap_or_default()
    }
}
