// SPDX-License-Identifier: GPL-2.0

//! The device that stands for an adapter's PCI function.

use core::ptr::{self, NonNull};
use kernel::{
    bindings,
    error::{from_err_ptr, to_result},
    prelude::*,
    str::CString,
};

/// A registered bus with one device. The networking core asks a device's bus for its number of
/// virtual functions, and the platform bus has no answer.
#[repr(C)]
struct Bus {
    raw: bindings::bus_type,
    name: CString,
    vfs: u8,
    registered: bool,
}

impl Bus {
    fn new(name: CString, vfs: u8) -> Result<Pin<KBox<Self>>> {
        let raw = bindings::bus_type {
            name: name.as_char_ptr(),
            num_vf: Some(Self::num_vf),
            ..pin_init::zeroed()
        };
        let this = Self {
            raw,
            name,
            vfs,
            registered: false,
        };
        let mut this = KBox::new(this, GFP_KERNEL)?;
        // SAFETY: The bus and its name stay in place until `drop` has unregistered it.
        to_result(unsafe { bindings::bus_register(&raw mut this.raw) })?;
        this.registered = true;
        Ok(this.into())
    }

    /// # Safety
    ///
    /// `device` must be on a [`Bus`].
    unsafe extern "C" fn num_vf(device: *mut bindings::device) -> c_int {
        // SAFETY: By the precondition; `raw` is the first member.
        unsafe { (*(*device).bus.cast::<Self>()).vfs.into() }
    }
}

impl Drop for Bus {
    fn drop(&mut self) {
        if self.registered {
            // SAFETY: `new` registered it.
            unsafe { bindings::bus_unregister(&raw mut self.raw) };
        }
    }
}

/// A registered platform device.
///
/// # Invariants
///
/// It is on `bus` if there is one, and else on the platform bus.
pub(crate) struct Parent {
    raw: NonNull<bindings::platform_device>,
    bus: Option<Pin<KBox<Bus>>>,
}

impl Parent {
    pub(crate) fn new((name, id): (&'static CStr, u16), vfs: u8) -> Result<Self> {
        let this = match vfs {
            0 => Self::on_platform_bus(name, id),
            _ => Self::with_vfs(name, id, vfs),
        }?;
        // SAFETY: The device is live, and has no mappings yet.
        unsafe { ffi_ext::provider_set_dma_coherent(this.device()) };
        // As for a real adapter, this has the DMA API skip syncs until it first bounces a buffer.
        // SAFETY: The device is live, and has no mappings yet.
        to_result(unsafe { bindings::dma_set_mask(this.device(), u64::MAX) })?;
        Ok(this)
    }

    fn on_platform_bus(name: &CStr, id: u16) -> Result<Self> {
        let info = bindings::platform_device_info {
            name: name.as_char_ptr(),
            id: id.into(),
            dma_mask: u64::MAX,
            ..pin_init::zeroed()
        };
        // SAFETY: `info` is valid, and the name is copied.
        let raw = from_err_ptr(unsafe { bindings::platform_device_register_full(&info) })?;
        let raw = NonNull::new(raw).ok_or(ENOMEM)?;
        Ok(Self { raw, bus: None })
    }

    fn with_vfs(name: &CStr, id: u16, vfs: u8) -> Result<Self> {
        let bus = Bus::new(CString::try_from_fmt(fmt!("{}.{}", name, id))?, vfs)?;
        // SAFETY: The name is copied.
        let raw = unsafe { bindings::platform_device_alloc(name.as_char_ptr(), id.into()) };
        let raw = NonNull::new(raw).ok_or(ENOMEM)?;
        // SAFETY: Nothing else has the new device yet. It leaves the bus before that is dropped.
        unsafe {
            let device = &raw mut (*raw.as_ptr()).dev;
            (*raw.as_ptr()).platform_dma_mask = u64::MAX;
            (*device).coherent_dma_mask = u64::MAX;
            (*device).bus = ptr::from_ref::<Bus>(&bus)
                .cast_mut()
                .cast::<bindings::bus_type>();
            (*device).init_name = bus.name.as_char_ptr();
            to_result(bindings::device_add(device))
                .inspect_err(|_| bindings::put_device(device))?;
        }
        let bus = Some(bus);
        Ok(Self { raw, bus })
    }

    pub(crate) fn device(&self) -> *mut bindings::device {
        // SAFETY: The platform device is live.
        unsafe { &raw mut (*self.raw.as_ptr()).dev }
    }
}

impl Drop for Parent {
    fn drop(&mut self) {
        // SAFETY: It is registered as the invariant says. Others may keep it longer than the bus.
        unsafe {
            if self.bus.is_none() {
                return bindings::platform_device_unregister(self.raw.as_ptr());
            }
            bindings::device_del(self.device());
            (*self.device()).bus = ptr::null_mut::<bindings::bus_type>();
            bindings::put_device(self.device());
        }
    }
}
