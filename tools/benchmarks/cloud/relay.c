/* relay PORT SERVER_PORT MICROSECONDS: passes loopback connections on to a server, that much later in each direction.
 *
 * It shares the processors with what is measured, so it is one thread that sleeps until there is work. Every piece is
 * delayed alike, so the order in which they were read is the order in which they fall due. */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <netinet/tcp.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/timerfd.h>
#include <time.h>
#include <unistd.h>

enum { MOST_SOCKETS = 8192, MOST_EVENTS = 256, LARGEST_PIECE = 1 << 16 };
static const long long SECOND = 1000000000;

/* Bytes on their way to a socket. An empty piece is the end of the stream. */
struct piece {
    struct piece *next;
    long long due;
    int socket;
    size_t size, written;
    char bytes[];
};
struct queue {
    struct piece *first, *last;
};
struct side {
    bool reading, writing;
    int other;
    struct queue arrived; /* Due, but the socket has no room: its reader may be frozen. */
};

static struct side sides[MOST_SOCKETS];
static struct queue travelling;
static long long delay;
static int poller;

static int checked(int result, const char *what) {
    if (result < 0) {
        perror(what);
        exit(1);
    }
    return result;
}

static long long now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * SECOND + time.tv_nsec;
}

static void push(struct queue *queue, struct piece *piece) {
    piece->next = NULL;
    *(queue->first ? &queue->last->next : &queue->first) = piece;
    queue->last = piece;
}

static struct piece *pop(struct queue *queue) {
    struct piece *piece = queue->first;
    queue->first = piece->next;
    return piece;
}

static void watch(int descriptor, unsigned events) {
    struct epoll_event event = {.events = events, .data.fd = descriptor};
    checked(epoll_ctl(poller, EPOLL_CTL_ADD, descriptor, &event), "epoll_ctl");
}

static struct sockaddr_in loopback(const char *port) {
    return (struct sockaddr_in){
        .sin_family = AF_INET, .sin_port = htons(atoi(port)), .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
}

static void open_side(int socket, int other) {
    int on = 1;
    setsockopt(socket, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
    fcntl(socket, F_SETFL, O_NONBLOCK);
    sides[socket] = (struct side){.reading = true, .writing = true, .other = other};
    watch(socket, EPOLLIN | EPOLLOUT | EPOLLRDHUP | EPOLLET);
}

static void connect_client(int listener, struct sockaddr_in address) {
    int client = checked(accept(listener, NULL, NULL), "accept");
    int server = checked(socket(AF_INET, SOCK_STREAM, 0), "socket");
    if (client >= MOST_SOCKETS || server >= MOST_SOCKETS || connect(server, (void *)&address, sizeof address)) {
        close(client);
        close(server);
        return;
    }
    open_side(client, server);
    open_side(server, client);
}

static void read_from(int socket, bool hung_up) {
    static char buffer[LARGEST_PIECE];
    while (sides[socket].reading) {
        ssize_t got = read(socket, buffer, sizeof buffer);
        if (got < 0 && errno == EAGAIN) return;
        size_t size = got < 0 ? 0 : got;
        struct piece *piece = malloc(sizeof *piece + size);
        *piece = (struct piece){.due = now() + delay, .socket = sides[socket].other, .size = size};
        memcpy(piece->bytes, buffer, size);
        push(&travelling, piece);
        sides[socket].reading = size > 0;
        if (size < sizeof buffer && !hung_up) return;
    }
}

static void end_stream(int socket) {
    shutdown(socket, SHUT_WR);
    sides[socket].writing = false;
    if (!sides[sides[socket].other].writing) {
        close(sides[socket].other);
        close(socket);
    }
}

static void write_to(int socket) {
    struct queue *arrived = &sides[socket].arrived;
    for (struct piece *piece; (piece = arrived->first); free(pop(arrived))) {
        if (!piece->size) end_stream(socket);
        while (piece->written < piece->size) {
            ssize_t sent = send(socket, piece->bytes + piece->written, piece->size - piece->written, MSG_NOSIGNAL);
            if (sent < 0 && errno == EAGAIN) return;
            if (sent < 0) break; /* Its reader has gone. */
            piece->written += sent;
        }
    }
}

static void deliver_what_is_due(int timer) {
    static long long alarm;
    while (travelling.first && travelling.first->due <= now()) {
        struct piece *piece = pop(&travelling);
        push(&sides[piece->socket].arrived, piece);
        write_to(piece->socket);
    }
    if (travelling.first && travelling.first->due != alarm) {
        alarm = travelling.first->due;
        struct itimerspec when = {.it_value = {alarm / SECOND, alarm % SECOND}};
        checked(timerfd_settime(timer, TFD_TIMER_ABSTIME, &when, NULL), "timerfd_settime");
    }
}

int main(int count, char **arguments) {
    if (count != 4) {
        fputs("usage: relay PORT SERVER_PORT MICROSECONDS\n", stderr);
        return 2;
    }
    struct sockaddr_in own = loopback(arguments[1]), server = loopback(arguments[2]);
    delay = atoll(arguments[3]) * 1000;
    poller = checked(epoll_create1(0), "epoll_create1");
    int timer = checked(timerfd_create(CLOCK_MONOTONIC, 0), "timerfd_create");
    int listener = checked(socket(AF_INET, SOCK_STREAM, 0), "socket");
    checked(bind(listener, (void *)&own, sizeof own), "bind");
    checked(listen(listener, SOMAXCONN), "listen");
    watch(timer, EPOLLIN | EPOLLET);
    watch(listener, EPOLLIN);
    for (struct epoll_event events[MOST_EVENTS];; deliver_what_is_due(timer)) {
        int ready = epoll_wait(poller, events, MOST_EVENTS, -1);
        for (int index = 0; index < ready; index++) {
            int descriptor = events[index].data.fd;
            if (descriptor == listener) {
                connect_client(listener, server);
            } else if (descriptor != timer) {
                unsigned happened = events[index].events;
                if (happened & ~EPOLLOUT) read_from(descriptor, happened & (EPOLLRDHUP | EPOLLHUP | EPOLLERR));
                write_to(descriptor);
            }
        }
    }
}
