// The sizes of a Llama and of its batches.
#pragma once

namespace llama {

/// The defaults are those of the small byte-level model.
struct Config {
  int vocabulary = 256;
  int width = 64;
  int hidden = 128;  // the width inside a perceptron or an expert
  int layers = 2;
  int heads = 8;
  int key_heads = 4;  // each serves `heads / key_heads` query heads
  int head_width = 8;
  int longest_context = 2048;
  double rope_theta = 10000;
  double norm_eps = 1e-5;
  bool tied = false;       // the output layer uses the embedding's weights
  int padding_token = -1;  // looking it up gives its embedding no gradient
  int experts = 0;         // if there are any, they replace the last layer's perceptron

  int batch = 16;    // sequences in a step, over all ranks
  int context = 32;  // tokens in a sequence
};

inline constexpr int experts_per_token = 2;

}  // namespace llama
