# SPDX-License-Identifier: GPL-2.0
#
# Builds against NVIDIA's OFED or DOCA where that has replaced ib_core. OFA_DIR names its headers,
# and an empty OFA_DIR chooses the kernel's own. The link "default" is not used, because it may be
# for another kernel.

ofed-places := $(foreach base,ofa_kernel ofa_kernel-dkms,\
	/usr/src/$(base)/$(if $(CONFIG_ARM64),aarch64,x86_64)/$(KERNELRELEASE) /usr/src/$(base)/$(KERNELRELEASE))
OFA_DIR ?= $(patsubst %/Module.symvers,%,$(firstword $(wildcard $(ofed-places:=/Module.symvers))))

ifneq ($(OFA_DIR),)
ifneq ($(words $(wildcard $(addprefix $(OFA_DIR)/,Module.symvers include/rdma/ib_verbs.h))),2)
$(error ipoib-rs: OFA_DIR=$(OFA_DIR) lacks Module.symvers or include/rdma, so it is no build of OFED)
endif

# OFED shadows some of the kernel's headers, so only our own C gets these, and the runtime does not.
# The directories must come before the kernel's.
ofed-includes := -I$(OFA_DIR)/include -I$(OFA_DIR)/include/uapi
ofed-cflags := -include $(OFA_DIR)/include/linux/compat-2.6.h
KBUILD_EXTRA_SYMBOLS += $(OFA_DIR)/Module.symvers
endif
