// SPDX-License-Identifier: GPL-2.0

//! Parameters, set as the module loader would set them. None of these is shown to users.

use crate::{to_array, Parameter, Text, Value};
use core::ptr;
use kernel::{bindings, error::to_result, module_param::KernelParam, prelude::*};

fn raw(description: &KernelParam) -> &bindings::kernel_param {
    // SAFETY: `KernelParam` is a transparent wrapper.
    unsafe { &*ptr::from_ref(description).cast() }
}

/// # Safety
///
/// No other thread uses `parameter`, and no [`Text`] read from it earlier is used again.
unsafe fn load<T: Value>(parameter: &'static Parameter<T>, text: &CStr) -> Result {
    let description = parameter.read_only(c"test");
    let raw = raw(&description);
    // SAFETY: The parser is static and suits the value, which by the contract is ours to write.
    to_result(unsafe { (*raw.ops).set.ok_or(ENOENT)?(text.as_char_ptr(), raw) })
}

#[kunit_tests(param_ext)]
mod suite {
    use super::*;

    #[test]
    fn integer_keeps_its_value_after_a_bad_one() {
        static DEPTH: Parameter<i32> = Parameter::new(128);
        // SAFETY: The parameter is this test's own.
        let set = |text| (unsafe { load(&DEPTH, text) }, DEPTH.get());
        assert_eq!(set(c"many"), (Err(EINVAL), 128));
        assert_eq!(set(c"0x10000"), (Ok(()), 65536));
        assert_eq!(set(c"-1"), (Ok(()), -1));
        assert_eq!(set(c"2147483648"), (Err(ERANGE), -1));
    }

    #[test]
    fn switch_takes_words_and_digits() {
        static CONNECTED: Parameter<bool> = Parameter::new(true);
        // SAFETY: The parameter is this test's own.
        let set = |text| (unsafe { load(&CONNECTED, text) }, CONNECTED.get());
        assert_eq!(set(c"maybe"), (Err(EINVAL), true));
        assert_eq!(set(c"0"), (Ok(()), false));
        assert_eq!(set(c"on"), (Ok(()), true));
    }

    #[test]
    fn text_is_absent_until_it_is_given() -> Result {
        static NAMES: Parameter<Text> = Parameter::new(Text::UNSET);
        assert_eq!(NAMES.get().get(), None);
        for text in [c"mlx5_0,mlx5_1", c""] {
            // SAFETY: The parameter is this test's own, and no text is kept.
            unsafe { load(&NAMES, text) }?;
            assert_eq!(NAMES.get().get(), Some(text));
        }
        // SAFETY: As above. The loader would free the copy in the same way.
        unsafe {
            (*Text::OPS).free.ok_or(ENOENT)?(NAMES.0.get().cast());
            NAMES.0.get().write(Text::UNSET);
        }
        Ok(())
    }

    #[test]
    fn description_has_the_name_and_the_permissions() {
        static DEPTH: Parameter<i32> = Parameter::new(0);
        let description = DEPTH.read_only(c"depth");
        // SAFETY: The name is a static C string.
        let name = unsafe { CStr::from_char_ptr(raw(&description).name) };
        assert_eq!((name, raw(&description).perm), (c"depth", 0o444));
        assert_eq!(raw(&DEPTH.writable(c"depth")).perm, 0o644);
        assert_eq!(to_array("parm=a\0"), *b"parm=a\0");
    }
}
