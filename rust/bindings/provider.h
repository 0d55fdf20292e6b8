/* SPDX-License-Identifier: GPL-2.0 */
/* Headers that only an RDMA provider needs. */

#include <rdma/ib_mad.h>
#include <rdma/ib_smi.h>

#include "../helpers/provider.c"
