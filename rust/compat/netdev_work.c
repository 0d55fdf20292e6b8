// SPDX-License-Identifier: GPL-2.0
/*
 * Runs a device's ndo_work under RTNL. Where the core has no such operation, a work item in the
 * device's private area stands in for it.
 */

typedef void (*rs_netdev_work_fn)(struct net_device *dev, unsigned long events);

struct rs_netdev_work {
	struct net_device *dev;
#ifdef LACKS_NDO_WORK
	struct delayed_work item;
	/* Guards @run, which is NULL once the item is cancelled. */
	spinlock_t lock;
	rs_netdev_work_fn run;
#endif
};

#ifdef LACKS_NDO_WORK
void rs_helper_netdev_work_schedule(struct rs_netdev_work *work)
{
	spin_lock_bh(&work->lock);
	if (work->run)
		mod_delayed_work(system_unbound_wq, &work->item, 0);
	spin_unlock_bh(&work->lock);
}

/* It never waits for RTNL, because it is cancelled under that lock. */
static void rs_netdev_work_run(struct work_struct *item)
{
	struct rs_netdev_work *work = container_of(item, struct rs_netdev_work, item.work);

	if (!rtnl_trylock()) {
		queue_delayed_work(system_unbound_wq, &work->item, 1);
		return;
	}
	if (work->run && work->dev->reg_state == NETREG_REGISTERED)
		work->run(work->dev, 1);
	rtnl_unlock();
}

void rs_helper_netdev_work_init(struct rs_netdev_work *work, struct net_device *dev, rs_netdev_work_fn run)
{
	work->dev = dev;
	work->run = run;
	spin_lock_init(&work->lock);
	INIT_DELAYED_WORK(&work->item, rs_netdev_work_run);
}

/* The caller holds RTNL. Afterwards the item is idle, and cannot be scheduled. */
void rs_helper_netdev_work_stop(struct rs_netdev_work *work)
{
	spin_lock_bh(&work->lock);
	work->run = NULL;
	spin_unlock_bh(&work->lock);
	cancel_delayed_work_sync(&work->item);
}
#else
void rs_helper_netdev_work_schedule(struct rs_netdev_work *work)
{
	netdev_work_sched(work->dev, 1);
}

void rs_helper_netdev_work_init(struct rs_netdev_work *work, struct net_device *dev, rs_netdev_work_fn run)
{
	work->dev = dev;
}

void rs_helper_netdev_work_stop(struct rs_netdev_work *work)
{
}
#endif
