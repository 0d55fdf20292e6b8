# SPDX-License-Identifier: GPL-2.0
#
# Makes a crate of the code blocks in the documentation of the files that it is given, so that they
# are compiled. The kernel's own support for that covers only the `kernel` crate.

BEGIN {
	print "//! The examples of the abstraction crates. They are never run."
	print "#![allow(dead_code)]"
	print "const __LOG_PREFIX: &[u8] = b\"examples\\0\";"
	print "struct LocalModule;"
	print "impl kernel::ModuleMetadata for LocalModule {"
	print "    const NAME: &'static kernel::str::CStr = c\"examples\";"
	print "    const THIS_MODULE: kernel::ThisModule = {"
	print "        // SAFETY: A null pointer stands for built-in code."
	print "        unsafe { kernel::ThisModule::from_ptr(core::ptr::null_mut()) }"
	print "    };"
	print "}"
}

!sub(/^ *\/\/[\/!] ?/, "") { next }

/^```/ {
	is_inside = !is_inside
	if (is_inside)
		printf "mod example_%d { // %s:%d\n#[allow(unused_imports)] use kernel::prelude::*;\n",
			++count, FILENAME, FNR
	else
		print "}"
	next
}

is_inside
