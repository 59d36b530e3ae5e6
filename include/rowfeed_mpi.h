/*
 * A rowfeed communicator over MPI 3 or later, for C99 and C++11.
 *
 * It is compiled in your program, against your MPI, so that rowfeed itself links none. Only
 * rowfeed_comm_from_mpi, and in C++ rowfeed::from_mpi, are meant to be called. The
 * second throws, so it is left out under -fno-exceptions.
 */
#ifndef ROWFEED_MPI_H
#define ROWFEED_MPI_H

#include <math.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "rowfeed.h"

/* MPI counts in int, so longer messages go in pieces. A multiple of 8, the same on all ranks. */
#ifndef ROWFEED_MPI_PIECE_BYTES
#define ROWFEED_MPI_PIECE_BYTES ((size_t)1 << 30U)
#endif

/* The tags of rowfeed's messages, and of the empty one that says "this rank has given up". */
enum { ROWFEED_MPI_DATA = 0, ROWFEED_MPI_GAVE_UP = 1 };

/* NOLINTBEGIN(modernize-use-nullptr): this is C too. */

typedef struct rowfeed_mpi_state {
  MPI_Comm comm;
  /* Both are 0 until the duplicate is made. */
  int rank, size;
  double timeout;
  /* The first failure. After it nothing here is freed, because MPI may still be using it. */
  rowfeed_status status;
  char message[MPI_MAX_ERROR_STRING];
  /* Of the collective that is running. */
  MPI_Request* requests;
  size_t posted;
  char* copies;
  char* send;
  char* receive;
} rowfeed_mpi_state;

static inline int rowfeed_mpi_fail(rowfeed_mpi_state* s, rowfeed_status status, const char* why) {
  if (s->status == ROWFEED_OK) snprintf(s->message, sizeof s->message, "%s", why);
  if (s->status == ROWFEED_OK) s->status = status;
  return 0;
}

static inline int rowfeed_mpi_ok(rowfeed_mpi_state* s, int code) {
  char why[MPI_MAX_ERROR_STRING] = "an unknown error of MPI";
  int length = 0;
  if (code == MPI_SUCCESS) return 1;
  MPI_Error_string(code, why, &length);
  return rowfeed_mpi_fail(s, ROWFEED_ERROR_PEER, why);
}

static inline int rowfeed_mpi_running(void) {
  int begun = 0, ended = 0;
  MPI_Initialized(&begun);
  MPI_Finalized(&ended);
  return begun && !ended;
}

static inline size_t rowfeed_mpi_piece(size_t left) {
  return left < ROWFEED_MPI_PIECE_BYTES ? left : ROWFEED_MPI_PIECE_BYTES;
}

static inline void rowfeed_mpi_say_given_up(rowfeed_mpi_state* s) {
  for (int peer = 0; peer < s->size; ++peer) {
    MPI_Request request;
    if (peer != s->rank &&
        MPI_Isend(s, 0, MPI_BYTE, peer, ROWFEED_MPI_GAVE_UP, s->comm, &request) == MPI_SUCCESS) {
      MPI_Request_free(&request);
    }
  }
}

/*
 * Makes room for a collective's requests, and sets the buffers that they are to use. A collective
 * cannot be called off, so one that may be given up at a deadline has to work on copies.
 */
static inline int rowfeed_mpi_begin(rowfeed_mpi_state* s, const void* send, size_t send_bytes,
                                    void* receive, size_t receive_bytes, size_t pieces) {
  const int timed = s->timeout < HUGE_VAL;
  if (!rowfeed_mpi_running()) return rowfeed_mpi_fail(s, ROWFEED_ERROR_PEER, "MPI is finalized");
  s->posted = 0;
  s->requests = (MPI_Request*)malloc((pieces + 1) * sizeof(MPI_Request));
  s->copies = timed ? (char*)malloc(send_bytes + receive_bytes + 1) : NULL;
  if (!s->requests || (timed && !s->copies)) {
    rowfeed_mpi_say_given_up(s);
    return rowfeed_mpi_fail(s, ROWFEED_ERROR_OUT_OF_MEMORY,
                            "there is no memory for MPI's messages");
  }
  s->send = timed ? s->copies : (char*)send;
  s->receive = timed ? s->copies + send_bytes : (char*)receive;
  if (timed && send_bytes > 0) memcpy(s->send, send, send_bytes);
  return 1;
}

static inline void rowfeed_mpi_posted(rowfeed_mpi_state* s, int code) {
  if (rowfeed_mpi_ok(s, code)) ++s->posted;
}

static inline int rowfeed_mpi_has_given_up(rowfeed_mpi_state* s, int peer) {
  int found = 0;
  if (s->size > 0) MPI_Iprobe(peer, ROWFEED_MPI_GAVE_UP, s->comm, &found, MPI_STATUS_IGNORE);
  return found;
}

/*
 * Tells all ranks that this one gives up. Those in the collective do the same, so the ones that
 * stay silent for a second are the missing ones. The failure names the first few.
 */
static inline void rowfeed_mpi_give_up(rowfeed_mpi_state* s, const char* reason) {
  const double deadline = MPI_Wtime() + 1;
  char ranks[96] = "", why[200];
  int missing = 0;
  rowfeed_mpi_say_given_up(s);
  for (int peer = 0; peer < s->size; ++peer) {
    const size_t used = strlen(ranks);
    if (peer == s->rank) continue;
    while (!rowfeed_mpi_has_given_up(s, peer) && MPI_Wtime() < deadline) {
    }
    if (rowfeed_mpi_has_given_up(s, peer) || ++missing > 6) continue;
    snprintf(ranks + used, sizeof ranks - used, "%s%d", used ? ", " : "", peer);
  }
  snprintf(why, sizeof why, "rank%s %s%s did not arrive (%s)", missing > 1 ? "s" : "", ranks,
           missing > 6 ? " and more" : "", reason);
  rowfeed_mpi_fail(s, ROWFEED_ERROR_TIMEOUT, missing ? why : reason);
}

/* Waits for the requests, and leaves `bytes` from `result` at `out`. */
static inline rowfeed_status rowfeed_mpi_end(rowfeed_mpi_state* s, const char* result, void* out,
                                             size_t bytes) {
  const double deadline = MPI_Wtime() + s->timeout;
  for (size_t i = 0; i < s->posted; ++i) {
    int done = 0;
    /* Even after a failure: these may be using the library's own buffers. */
    if (!s->copies) rowfeed_mpi_ok(s, MPI_Wait(&s->requests[i], MPI_STATUS_IGNORE));
    while (s->copies && s->status == ROWFEED_OK &&
           rowfeed_mpi_ok(s, MPI_Test(&s->requests[i], &done, MPI_STATUS_IGNORE)) && !done) {
      char why[64];
      if (MPI_Wtime() >= deadline) {
        snprintf(why, sizeof why, "MPI has not finished after %g s", s->timeout);
        rowfeed_mpi_give_up(s, why);
      } else if (rowfeed_mpi_has_given_up(s, MPI_ANY_SOURCE)) {
        rowfeed_mpi_give_up(s, "another rank has given up waiting, or has no memory");
      }
    }
  }
  if (s->status != ROWFEED_OK) return s->status;
  if (s->copies && bytes > 0) memcpy(out, result, bytes);
  free(s->copies);
  free((void*)s->requests);
  return ROWFEED_OK;
}

static inline rowfeed_status rowfeed_mpi_sum(void* context, int64_t* values, size_t count) {
  rowfeed_mpi_state* s = (rowfeed_mpi_state*)context;
  const size_t bytes = count * sizeof *values;
  if (!rowfeed_mpi_begin(s, values, bytes, NULL, 0, bytes / ROWFEED_MPI_PIECE_BYTES + 1)) {
    return s->status;
  }
  for (size_t at = 0; at < bytes; at += ROWFEED_MPI_PIECE_BYTES) {
    const int length = (int)(rowfeed_mpi_piece(bytes - at) / sizeof *values);
    rowfeed_mpi_posted(s, MPI_Iallreduce(MPI_IN_PLACE, s->send + at, length, MPI_INT64_T, MPI_SUM,
                                         s->comm, &s->requests[s->posted]));
  }
  return rowfeed_mpi_end(s, s->send, values, bytes);
}

/* Posts what passes between this rank and one other. MPI keeps the pieces in order. */
static inline void rowfeed_mpi_swap(rowfeed_mpi_state* s, int peer, const char* send,
                                    size_t send_bytes, char* receive, size_t receive_bytes) {
  for (size_t at = 0; at < receive_bytes; at += ROWFEED_MPI_PIECE_BYTES) {
    rowfeed_mpi_posted(
        s, MPI_Irecv(receive + at, (int)rowfeed_mpi_piece(receive_bytes - at), MPI_BYTE, peer,
                     ROWFEED_MPI_DATA, s->comm, &s->requests[s->posted]));
  }
  for (size_t at = 0; at < send_bytes; at += ROWFEED_MPI_PIECE_BYTES) {
    rowfeed_mpi_posted(s, MPI_Isend(send + at, (int)rowfeed_mpi_piece(send_bytes - at), MPI_BYTE,
                                    peer, ROWFEED_MPI_DATA, s->comm, &s->requests[s->posted]));
  }
}

static inline rowfeed_status rowfeed_mpi_all_gather(void* context, const void* mine, size_t bytes,
                                                    void* all) {
  rowfeed_mpi_state* s = (rowfeed_mpi_state*)context;
  const size_t total = bytes * (size_t)s->size;
  const size_t pieces = 2 * (total / ROWFEED_MPI_PIECE_BYTES + (size_t)s->size);
  if (!rowfeed_mpi_begin(s, mine, bytes, all, total, pieces)) return s->status;
  if (total <= ROWFEED_MPI_PIECE_BYTES) {
    rowfeed_mpi_posted(s, MPI_Iallgather(s->send, (int)bytes, MPI_BYTE, s->receive, (int)bytes,
                                         MPI_BYTE, s->comm, s->requests));
  } else {
    for (int peer = 0; peer < s->size; ++peer) {
      rowfeed_mpi_swap(s, peer, s->send, bytes, s->receive + bytes * (size_t)peer, bytes);
    }
  }
  return rowfeed_mpi_end(s, s->receive, all, total);
}

/* MPI_Alltoallv has int offsets, and no rank knows whether another's would fit. */
static inline rowfeed_status rowfeed_mpi_all_to_all(void* context, const void* send,
                                                    const size_t* send_bytes, void* receive,
                                                    const size_t* receive_bytes) {
  rowfeed_mpi_state* s = (rowfeed_mpi_state*)context;
  size_t sent = 0, received = 0;
  for (int peer = 0; peer < s->size; ++peer) {
    sent += send_bytes[peer];
    received += receive_bytes[peer];
  }
  const size_t pieces = (sent + received) / ROWFEED_MPI_PIECE_BYTES + 2 * (size_t)s->size;
  if (!rowfeed_mpi_begin(s, send, sent, receive, received, pieces)) return s->status;
  sent = received = 0;
  for (int peer = 0; peer < s->size; ++peer) {
    rowfeed_mpi_swap(s, peer, s->send + sent, send_bytes[peer], s->receive + received,
                     receive_bytes[peer]);
    sent += send_bytes[peer];
    received += receive_bytes[peer];
  }
  return rowfeed_mpi_end(s, s->receive, receive, received);
}

static inline const char* rowfeed_mpi_last_error(void* context) {
  return ((rowfeed_mpi_state*)context)->message;
}

static inline void rowfeed_mpi_release(void* context) {
  rowfeed_mpi_state* s = (rowfeed_mpi_state*)context;
  if (s->status != ROWFEED_OK) return;
  if (rowfeed_mpi_running()) MPI_Comm_free(&s->comm);
  free(s);
}

static inline const char* rowfeed_mpi_refusal(MPI_Comm mpi, double timeout, rowfeed_comm** comm) {
  int between_groups = 0;
  if (!comm) return "comm is NULL";
  if (!(timeout > 0)) return "timeout must be a positive number of seconds, or INFINITY";
  if (!rowfeed_mpi_running()) return "MPI is not running; call this after MPI_Init";
  if (mpi == MPI_COMM_NULL) return "the MPI communicator is MPI_COMM_NULL";
  MPI_Comm_test_inter(mpi, &between_groups);
  return between_groups ? "the MPI communicator is an intercommunicator; merge it first" : NULL;
}

/*
 * Collective. Makes a communicator over a duplicate of `mpi`, so that it meets none of your own
 * messages. Free it on all ranks with rowfeed_comm_free, before or after MPI_Finalize. An error of
 * MPI on the duplicate gives ROWFEED_ERROR_PEER, whatever handler `mpi` has.
 *
 * `timeout` is the most seconds to wait in one collective, or INFINITY. A finite one costs a copy
 * of every message. After a timeout MPI_Finalize may wait for ever: end the job with MPI_Abort.
 * MPI is called on the threads that call rowfeed, so choose its thread level to suit them.
 */
static inline rowfeed_status rowfeed_comm_from_mpi(MPI_Comm mpi, double timeout,
                                                   rowfeed_comm** comm) {
  const char* refusal = rowfeed_mpi_refusal(mpi, timeout, comm);
  rowfeed_collectives table;
  if (comm) *comm = NULL;
  if (refusal) return rowfeed_comm_agree(NULL, ROWFEED_ERROR_INVALID_ARGUMENT, refusal);
  rowfeed_mpi_state* s = (rowfeed_mpi_state*)calloc(1, sizeof *s);
  if (!s) return rowfeed_comm_agree(NULL, ROWFEED_ERROR_OUT_OF_MEMORY, "there is no memory");
  s->timeout = timeout;
  if (rowfeed_mpi_begin(s, NULL, 0, NULL, 0, 1)) {
    rowfeed_mpi_posted(s, MPI_Comm_idup(mpi, &s->comm, s->requests));
    rowfeed_mpi_end(s, NULL, NULL, 0);
  }
  if (s->status != ROWFEED_OK) return rowfeed_comm_agree(NULL, s->status, s->message);

  /* The duplicate has your handler, which by default ends the job. */
  MPI_Comm_set_errhandler(s->comm, MPI_ERRORS_RETURN);
  MPI_Comm_rank(s->comm, &s->rank);
  MPI_Comm_size(s->comm, &s->size);
  memset(&table, 0, sizeof table);
  table.struct_size = sizeof table;
  table.rank = s->rank;
  table.world_size = s->size;
  table.context = s;
  table.sum = rowfeed_mpi_sum;
  table.all_gather = rowfeed_mpi_all_gather;
  table.all_to_all = rowfeed_mpi_all_to_all;
  table.last_error = rowfeed_mpi_last_error;
  table.release = rowfeed_mpi_release;
  const rowfeed_status status = rowfeed_comm_new(&table, comm);
  if (status != ROWFEED_OK) rowfeed_mpi_release(s);
  return status;
}

/* NOLINTEND(modernize-use-nullptr) */

#if defined(__cplusplus) && defined(__cpp_exceptions)
#include "rowfeed/comm.hpp"

namespace rowfeed {

// Collective. A communicator over a duplicate of `mpi`. See rowfeed_comm_from_mpi.
static inline Communicator from_mpi(MPI_Comm mpi, double timeout = HUGE_VAL) {
  return Communicator(detail::create<rowfeed_comm>(rowfeed_comm_from_mpi, mpi, timeout));
}

}  // namespace rowfeed
#endif

#endif /* ROWFEED_MPI_H */
