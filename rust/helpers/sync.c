// SPDX-License-Identifier: GPL-2.0

#include <linux/cpumask.h>
#include <linux/mm.h>
#include <linux/ratelimit.h>
#include <linux/sched/mm.h>
#include <linux/spinlock.h>
#include <linux/workqueue.h>

void rs_helper_spin_lock_bh(spinlock_t *lock)
{
	spin_lock_bh(lock);
}

int rs_helper_spin_trylock_bh(spinlock_t *lock)
{
	return spin_trylock_bh(lock);
}

void rs_helper_spin_unlock_bh(spinlock_t *lock)
{
	spin_unlock_bh(lock);
}

struct workqueue_struct *rs_helper_alloc_reclaim_workqueue(const char *name)
{
	return alloc_ordered_workqueue("%s", WQ_MEM_RECLAIM, name);
}

void rs_helper_INIT_WORK(struct work_struct *work, work_func_t func)
{
	INIT_WORK(work, func);
}

void rs_helper_INIT_DELAYED_WORK(struct delayed_work *work, work_func_t func)
{
	INIT_DELAYED_WORK(work, func);
}

bool rs_helper_queue_work(struct workqueue_struct *queue, struct work_struct *work)
{
	return queue_work(queue, work);
}

bool rs_helper_mod_delayed_work(struct workqueue_struct *queue, struct delayed_work *work,
				unsigned long delay)
{
	return mod_delayed_work(queue, work, delay);
}

unsigned int rs_helper_memalloc_noio_save(void)
{
	return memalloc_noio_save();
}

void rs_helper_memalloc_noio_restore(unsigned int flags)
{
	memalloc_noio_restore(flags);
}

unsigned int rs_helper_num_online_cpus(void)
{
	return num_online_cpus();
}

unsigned long rs_helper_totalram_pages(void)
{
	return totalram_pages();
}

/* The flag keeps the core from logging how many events it has suppressed. */
void rs_helper_ratelimit_state_init_quiet(struct ratelimit_state *state, int interval, int burst)
{
	ratelimit_state_init(state, interval, burst);
	ratelimit_set_flags(state, RATELIMIT_MSG_ON_RELEASE);
}

bool rs_helper_ratelimit(struct ratelimit_state *state)
{
	return __ratelimit(state);
}
