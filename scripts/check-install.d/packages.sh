# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash disable=SC2034
#
# What check-install's system has. A stage first removes the groups that its host would lack.

SITE=(initramfs-tools dracut-core zstd openssl mount opensm iproute2 iputils-ping python3)
# Taken from the first line of the package's dependencies, so that a dependency that it forgets is missed.
read -ra COMPILERS < <(sed -n 's/^Depends: [^,]*, //p' /src/packaging/dkms/debian/control | sed 's/([^)]*)//g; s/,//g')
PACKAGERS=(git debhelper dh-dkms rpm rpmlint)
