// SPDX-License-Identifier: GPL-2.0
/*
 * load CLIENT_NETNS SERVER_NETNS SERVER_ADDRESS udp|tcp|burst SIZE COUNT
 * load CLIENT_NETNS SERVER_NETNS SERVER_ADDRESS udp SIZE COUNT PEERS
 *
 * Plays both ends of COUNT round trips, writes, or bursts of datagrams of SIZE
 * bytes, once to warm up and then ROUNDS times, and prints each round's
 * nanoseconds. It never sleeps in a round, so under QEMU's -icount those are
 * instructions.
 *
 * It prints "warm" before the rounds that count, and waits for a line of input
 * there and at its end, so that the caller can read counters.
 *
 * With PEERS, the round trips go to that many servers in turn. Server N, from
 * 0, has SERVER_ADDRESS plus N, on the interface peerN.
 */

#define _GNU_SOURCE
#include <arpa/inet.h>
#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <net/if.h>
#include <netinet/udp.h>
#include <sched.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "marks.h"

#define ROUNDS 3
#define BURST 32
#define MAX_SIZE (128 * 1024)
#define MAX_PEERS 500
#define PATIENCE_MS 10000

struct pair {
	int client, server;
};

static struct pair pairs[MAX_PEERS];
static int pair_count = 1;

static char sent[MAX_SIZE], received[MAX_SIZE];

static long long now_ns(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec * 1000000000LL + now.tv_nsec;
}

static int socket_in(const char *netns, int type)
{
	int namespace = open(netns, O_RDONLY), fd;

	if (namespace < 0 || setns(namespace, CLONE_NEWNET))
		err(1, "%s", netns);
	close(namespace);
	fd = socket(AF_INET, type, 0);
	if (fd < 0)
		err(1, "socket");
	return fd;
}

static void bind_to_peer(int fd, int number)
{
	char name[IFNAMSIZ];

	snprintf(name, sizeof(name), "peer%d", number);
	if (setsockopt(fd, SOL_SOCKET, SO_BINDTODEVICE, name, strlen(name)))
		err(1, "%s", name);
}

/* Connects the two sockets to each other. For TCP, replaces the server with the accepted one. */
static void join(struct pair *pair, in_addr_t server_address, bool tcp)
{
	struct sockaddr_in address = { .sin_family = AF_INET, .sin_addr = { server_address } };
	struct sockaddr *generic = (struct sockaddr *)&address;
	socklen_t length = sizeof(address);

	if (bind(pair->server, generic, length) || getsockname(pair->server, generic, &length) ||
	    (tcp && listen(pair->server, 1)) || connect(pair->client, generic, length))
		err(1, "connecting to %s", inet_ntoa(address.sin_addr));
	if (tcp)
		pair->server = accept(pair->server, NULL, NULL);
	else if (getsockname(pair->client, generic, &length) ||
		 connect(pair->server, generic, length))
		pair->server = -1;
	if (pair->server < 0)
		err(1, "connecting back");
}

/* Returns the bytes moved, or 0 if the call would have slept. */
static size_t moved(ssize_t result)
{
	if (result < 0 && errno != EAGAIN)
		err(1, "moving data");
	return result < 0 ? 0 : result;
}

/* Lets the kernel's threads run. *since is 0 at the first try after any progress. */
static void wait_busily(long long *since)
{
	if (!*since)
		*since = now_ns();
	else if (now_ns() - *since > PATIENCE_MS * 1000000LL)
		errx(1, "the traffic stopped");
	sched_yield();
}

/* For more than one, the sender has UDP_SEGMENT. */
static void pass_datagrams(int from, int to, size_t size, int count)
{
	long long since = 0;
	size_t length;

	while (!moved(send(from, sent, size * count, MSG_DONTWAIT)))
		wait_busily(&since);
	while (count--) {
		while (!(length = moved(recv(to, received, sizeof(received), MSG_DONTWAIT))))
			wait_busily(&since);
		if (length != size)
			errx(1, "sent %zu bytes and received %zu", size, length);
	}
}

static void bursts(size_t size, long count)
{
	int client = pairs->client, server = pairs->server;
	int segment = size, room = BURST * MAX_SIZE;

	if (size * BURST > MAX_SIZE ||
	    setsockopt(server, SOL_SOCKET, SO_RCVBUFFORCE, &room, sizeof(room)) ||
	    setsockopt(client, SOL_UDP, UDP_SEGMENT, &segment, sizeof(segment)))
		errx(1, "cannot send bursts of %zu bytes", size);
	while (count--)
		pass_datagrams(client, server, size, BURST);
}

static void round_trips(size_t size, long count)
{
	for (long trip = 0; trip < count; trip++) {
		const struct pair *pair = &pairs[trip % pair_count];

		pass_datagrams(pair->client, pair->server, size, 1);
		pass_datagrams(pair->server, pair->client, size, 1);
	}
}

static void stream(size_t size, long count)
{
	int client = pairs->client, server = pairs->server;
	size_t to_send = size * count, to_receive = to_send, length;
	long long since = 0;

	while (to_receive) {
		if (to_send)
			to_send -= moved(send(client, sent, to_send < size ? to_send : size,
					      MSG_DONTWAIT));
		length = moved(recv(server, received, sizeof(received), MSG_DONTWAIT));
		to_receive -= length;
		if (length)
			since = 0;
		else
			wait_busily(&since);
	}
}

static void wait_for_caller(void)
{
	fflush(stdout);
	if (getchar() != '\n')
		errx(1, "the caller has gone");
}

int main(int argc, char **argv)
{
	void (*work)(size_t, long);
	long long elapsed[ROUNDS];
	bool tcp, peers = argc == 8;
	struct in_addr first;
	long size, count;

	if (argc != 7 && !peers)
		errx(2, "usage: load CLIENT_NETNS SERVER_NETNS ADDRESS udp|tcp|burst SIZE COUNT [PEERS]");
	if (!inet_aton(argv[3], &first))
		errx(2, "bad address %s", argv[3]);
	tcp = !strcmp(argv[4], "tcp");
	size = atol(argv[5]);
	count = atol(argv[6]);
	if (size < 1 || size > MAX_SIZE || count < 1)
		errx(2, "SIZE is from 1 to %d, and COUNT at least 1", MAX_SIZE);
	if (peers)
		pair_count = atoi(argv[7]);
	if (pair_count < 1 || pair_count > MAX_PEERS)
		errx(2, "PEERS is from 1 to %d", MAX_PEERS);

	for (int number = 0; number < pair_count; number++) {
		struct pair *pair = &pairs[number];

		pair->client = socket_in(argv[1], tcp ? SOCK_STREAM : SOCK_DGRAM);
		pair->server = socket_in(argv[2], tcp ? SOCK_STREAM : SOCK_DGRAM);
		if (peers)
			bind_to_peer(pair->server, number);
		join(pair, htonl(ntohl(first.s_addr) + number), tcp);
	}
	memset(sent, 0xa5, sizeof(sent));

	work = tcp ? stream : !strcmp(argv[4], "burst") ? bursts : round_trips;
	work(size, count);
	puts("warm");
	wait_for_caller();
	MARK(MARK_START);
	for (int round = 0; round < ROUNDS; round++) {
		long long start = now_ns();

		work(size, count);
		elapsed[round] = now_ns() - start;
	}
	MARK(MARK_STOP);

	if (memcmp(sent, received, tcp ? 1 : size))
		errx(1, "the data changed on its way");
	for (int round = 0; round < ROUNDS; round++)
		printf("%lld%c", elapsed[round], round + 1 < ROUNDS ? ',' : '\n');
	wait_for_caller();
	return 0;
}
