// Reads scattered blocks from another agent, through ferry's C interface.
// Build it with `make bin/transfer`.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "ferry.h"

static int64_t must(int64_t result) {
  if (result < 0) fprintf(stderr, "%s\n", ferry_error()), exit(1);
  return result;
}

static void log_line(uintptr_t file, int level, const char *line) {
  fprintf((FILE *)file, "%s: %s\n", level >= FERRY_LOG_ERROR ? "error" : "warning", line);
}

int main(void) {
  ferry_set_log(FERRY_LOG_WARNING, log_line, (uintptr_t)stderr);

  // The two agents would usually be in two processes.
  const char *settings = "{\"Listen\": \"127.0.0.1:0\"}";
  ferry_handle prefill = must(ferry_agent_new("prefill", settings)), decode = must(ferry_agent_new("decode", settings));

  ferry_desc cache = {.len = 12};
  must(ferry_alloc(prefill, FERRY_DRAM, &cache, "kv"));
  memcpy((void *)cache.addr, "AAAABBBBCCCC", 12);

  char pages[] = "............";
  ferry_desc ours = {(uintptr_t)pages, 12, 0};
  must(ferry_register(decode, FERRY_DRAM, &ours, 1, NULL));

  ferry_bytes blob, peer, regions, path;
  must(ferry_get_metadata(prefill, &blob));
  must(ferry_load_metadata(decode, blob.data, blob.len, &peer));
  int kind = must(ferry_remote_list(decode, peer.data, "kv", &regions));

  // Any function that may wait can be given a deadline, by passing a call in place of its agent.
  ferry_handle call = must(ferry_call_new(decode, 5.0));
  if (ferry_connect(call, peer.data) == FERRY_ERR_ACTIVE) ferry_wait(call, -1);
  must(ferry_connect(call, peer.data));
  must(ferry_release(call));

  // Each side is three blocks of four bytes.
  ferry_run local_run = {ours.addr, 4, 0, 4, 3}, remote_run = {((ferry_desc *)regions.data)->addr, 4, 0, 4, 3};
  ferry_handle local = must(ferry_prepare_strided(decode, NULL, FERRY_DRAM, &local_run, 1));
  ferry_handle remote = must(ferry_prepare_strided(decode, peer.data, kind, &remote_run, 1));

  int64_t to[] = {0, 2}, from[] = {2, 0};
  ferry_handle request = must(ferry_make_request(FERRY_READ, local, to, 2, remote, from, 2, "req-17", 6));
  must(ferry_post(request, NULL));
  must(ferry_wait(request, -1));
  must(ferry_get_path(request, &path));
  printf("%s by %s\n", pages, path.data);

  ferry_notif *notifs;
  must(ferry_get_notifs(prefill, -1, &notifs));
  printf("%s from %s\n", notifs[0].msg, notifs[0].from);

  free(notifs), free(path.data), free(regions.data), free(peer.data), free(blob.data);
  must(ferry_release(request));
  must(ferry_free(prefill, cache.addr));
  must(ferry_agent_close(decode));
  must(ferry_agent_close(prefill));
}
