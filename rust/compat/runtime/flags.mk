# SPDX-License-Identifier: GPL-2.0
#
# rustc's options for the target kernel. They come from its CONFIG_ options alone, since an older
# kernel's own rules for Rust are missing or out of date.

# Older kernels have these without MITIGATION_.
mitigates = $(CONFIG_MITIGATION_$(1))$(CONFIG_$(1))

# $(1) if rustc knows that option, or else $(2). Some were renamed between 1.85 and today.
rustc-options := $(shell $(RUSTC) -Chelp -Zhelp 2>/dev/null | sed -En 's/^ *(-[CZ]) +([a-z0-9-]+)=.*/\1\2/p')
rustc-either = $(if $(filter $(firstword $(subst =, ,$(1))),$(rustc-options)),$(1),$(2))

unmatched := $(shell . $(src)/scripts/install.d/kernel.sh; runtime_obstacle $(objtree))
ifneq ($(unmatched),)
$(error ipoib-rs: $(unmatched))
endif

ifdef CONFIG_X86_64
target-name := x86_64-unknown-none
retpoline := ,+retpoline-external-thunk,+retpoline-indirect-branches,+retpoline-indirect-calls
sls := ,+harden-sls-ijmp,+harden-sls-ret
target-features := $(if $(call mitigates,RETPOLINE),$(retpoline))$(if $(call mitigates,SLS),$(sls))
arch-flags := -Ccode-model=kernel -Cno-redzone=y -Ztune-cpu=generic -Zplt=yes -Cforce-unwind-tables=n \
	$(if $(CONFIG_X86_KERNEL_IBT),-Zcf-protection=branch) \
	$(if $(CONFIG_X86_KERNEL_IBT)$(call mitigates,RETPOLINE),\
		$(call rustc-either,-Cjump-tables=n,-Zno-jump-tables)) \
	$(if $(call mitigates,RETPOLINE),$(call rustc-either,-Zindirect-branch-cs-prefix,\
		-Zllvm_module_flag=indirect_branch_cs_prefix:u32:1:override)) \
	$(if $(call mitigates,RETHUNK),-Zfunction-return=thunk-extern) \
	$(if $(CONFIG_CALL_PADDING),\
		-Zpatchable-function-entry=$(CONFIG_FUNCTION_PADDING_BYTES)$(comma)$(CONFIG_FUNCTION_PADDING_BYTES))
else
target-name := aarch64-unknown-none-softfloat
branch-protection := $(strip $(if $(CONFIG_ARM64_BTI_KERNEL),bti) $(if $(CONFIG_ARM64_PTR_AUTH_KERNEL),pac-ret))
# With DYNAMIC_SCS the kernel reads the unwind tables at load, and turns pointer authentication into
# pushes and pops of the shadow call stack.
arch-flags := $(if $(branch-protection),-Zbranch-protection=$(subst $(space),$(comma),$(branch-protection))) \
	$(if $(CONFIG_UNWIND_TABLES),-Cforce-unwind-tables=y -Zuse-sync-unwind=n,-Cforce-unwind-tables=n) \
	$(if $(CONFIG_SHADOW_CALL_STACK),-Zfixed-x18 $(if $(CONFIG_DYNAMIC_SCS),,-Zsanitizer=shadow-call-stack))
endif

# The checks are calls, so that they need not know where the kernel keeps its shadow memory.
kasan-flags := -Zsanitizer=kernel-address -Zsanitizer-recover=kernel-address \
	$(addprefix -Cllvm-args=-asan-,instrumentation-with-call-threshold=0 stack=0 globals=0 \
		kernel-mem-intrinsic-prefix=0)

target-flags := --target=$(abspath $(out))/target.json --sysroot=/dev/null -Zunstable-options \
	-Cpanic=abort -Copt-level=2 -Ccodegen-units=1 -Cdebug-assertions=n -Coverflow-checks=y \
	-Csymbol-mangling-version=v0 -Crelocation-model=static -Zfunction-sections=n \
	-Zmerge-functions=disabled $(arch-flags) \
	$(if $(CONFIG_DEBUG_INFO),-Cdebuginfo=1) \
	$(if $(CONFIG_FRAME_POINTER),-Cforce-frame-pointers=y) \
	$(if $(CONFIG_KASAN_GENERIC),$(kasan-flags))
