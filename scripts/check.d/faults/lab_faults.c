// SPDX-License-Identifier: GPL-2.0
/*
 * Commits one fault of each kind that the debug kernel is there to catch, so
 * that test-lab can see the lab's verdict fail. Load it only in a guest.
 */

#include <kunit/test.h>
#include <linux/dma-mapping.h>
#include <linux/module.h>
#include <linux/platform_device.h>
#include <linux/refcount.h>
#include <linux/slab.h>
#include <net/page_pool/helpers.h>

static bool fatal;
module_param(fatal, bool, 0);
MODULE_PARM_DESC(fatal, "End with a CFI failure, which stops the kernel");

/* Volatile, or the compiler would remove the faults. */
static char *volatile buffer;
static void *volatile callee;

static DEFINE_MUTEX(first);
static DEFINE_MUTEX(second);

static void leak(void)
{
	/* Several: a stale pointer on some stack can hide one. */
	for (int i = 0; i < 16; i++)
		buffer = kmalloc(200, GFP_KERNEL);
}

static void use_after_free(void)
{
	buffer = kmalloc(8, GFP_KERNEL);
	kfree(buffer);
	READ_ONCE(*buffer);
}

static void lock_both(struct mutex *outer, struct mutex *inner)
{
	guard(mutex)(outer);
	guard(mutex)(inner);
}

static void sleep_while_atomic(void)
{
	guard(preempt)();
	might_sleep();
}

static void revive_dead_reference(void)
{
	refcount_t count = REFCOUNT_INIT(0);

	refcount_inc(&count);
}

static void keep_page_from_pool(void)
{
	struct page_pool *pool = page_pool_create(&(struct page_pool_params){ .nid = NUMA_NO_NODE });

	if (IS_ERR(pool))
		return;
	page_pool_alloc_pages(pool, GFP_KERNEL);
	page_pool_destroy(pool);
}

/* Syncs what was never mapped, and maps what is never unmapped. */
static void misuse_dma(void)
{
	struct platform_device *pdev = platform_device_register_simple("lab_faults", -1, NULL, 0);

	if (IS_ERR(pdev))
		return;
	dma_sync_single_for_cpu(&pdev->dev, PAGE_SIZE, 8, DMA_FROM_DEVICE);
	dma_mapping_error(&pdev->dev, dma_map_page(&pdev->dev, ZERO_PAGE(0), 0, 8, DMA_TO_DEVICE));
}

static void call_with_wrong_type(void)
{
	callee = leak;
	((int (*)(int))callee)(0);
}

static void failing_case(struct kunit *test)
{
	KUNIT_FAIL(test, "on purpose");
}

static struct kunit_case cases[] = { KUNIT_CASE(failing_case), {} };
static struct kunit_suite suite = { .name = "lab_faults", .test_cases = cases };
kunit_test_suite(suite);

static int __init faults_init(void)
{
	if (fatal)
		call_with_wrong_type();
	leak();
	/* First: lockdep turns itself off at any other report. */
	lock_both(&first, &second);
	lock_both(&second, &first);
	use_after_free();
	sleep_while_atomic();
	revive_dead_reference();
	keep_page_from_pool();
	misuse_dma();
	return 0;
}
module_init(faults_init);

static void __exit faults_exit(void)
{
}
module_exit(faults_exit);

MODULE_DESCRIPTION("Deliberate faults, to test the lab");
MODULE_LICENSE("GPL");
