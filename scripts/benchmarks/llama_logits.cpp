// For gguf_quality.py: reads windows of int32 token ids, and writes each window's float32 logits.
//     g++ -O2 llama_logits.cpp -I L/include -I L/ggml/include -L L/b/bin -lllama -Wl,-rpath,L/b/bin -o llama_logits
//     ./llama_logits FILE WINDOW THREADS
// L is llama.cpp's source, built in L/b.
#include <cstdio>
#include <cstdlib>

#include "llama.h"

int main(int count, char **arguments) {
    if (count != 4) return 2;
    llama_log_set([](ggml_log_level level, const char *text, void *) { fputs(level == GGML_LOG_LEVEL_ERROR ? text : "", stderr); }, nullptr);
    llama_backend_init();
    llama_model *model = llama_model_load_from_file(arguments[1], llama_model_default_params());
    if (!model) return 1;
    size_t window = atoi(arguments[2]), classes = llama_vocab_n_tokens(llama_model_get_vocab(model));
    llama_context_params options = llama_context_default_params();
    options.n_ctx = options.n_batch = window;
    options.n_threads = options.n_threads_batch = atoi(arguments[3]);
    llama_context *context = llama_init_from_model(model, options);
    llama_batch batch = llama_batch_init(window, 0, 1);
    batch.n_tokens = window;
    for (size_t at = 0; at < window; at++)
        batch.pos[at] = at, batch.n_seq_id[at] = 1, batch.seq_id[at][0] = 0, batch.logits[at] = true;
    while (fread(batch.token, sizeof(llama_token), window, stdin) == window) {
        llama_memory_clear(llama_get_memory(context), true);
        if (llama_decode(context, batch)) return 1;
        fwrite(llama_get_logits(context), sizeof(float), window * classes, stdout);
        fflush(stdout);
    }
}
