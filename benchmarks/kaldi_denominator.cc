// Times the forward-backward of Kaldi's LF-MMI denominator. It prints the minimum time in seconds,
// the sum of the batch's total scores, the leaky-HMM coefficient, and each state's initial
// probability.
//
// Usage: denominator GRAPH SCORES BATCH_SIZE FRAMES CLASSES REPEATS
//
// GRAPH has the format of kaldi_arcs.h. SCORES is a float32 array (FRAMES, BATCH_SIZE, CLASSES).
#include <chrono>
#include <iomanip>
#include <iostream>
#include <limits>

#include "chain/chain-denominator.h"
#include "kaldi_arcs.h"

int main(int, char **argv) {
  using namespace kaldi;
  using Clock = std::chrono::steady_clock;
  std::ifstream graph_stream(argv[1], std::ios::binary);
  std::ifstream scores_stream(argv[2], std::ios::binary);
  const int batch_size = std::stoi(argv[3]);
  const int num_frames = std::stoi(argv[4]);
  const int num_classes = std::stoi(argv[5]);
  const int repeat_count = std::stoi(argv[6]);

  // Kaldi reserves label 0 for epsilon, so a label is its class plus 1.
  const auto denominator_fst = ReadFst<fst::StdArc>(graph_stream, [](ArcRecord arc) {
    return fst::StdArc(arc.label + 1, 0, -arc.score, arc.dst);
  });
  const chain::DenominatorGraph graph(denominator_fst, num_classes);

  const int num_rows = num_frames * batch_size;
  Matrix<float> host_scores(num_rows, num_classes, kUndefined, kStrideEqualNumCols);
  ReadValues(scores_stream, host_scores.Data(), size_t(num_rows) * num_classes);
  const CuMatrix<float> scores(host_scores);

  const chain::ChainTrainingOptions options;
  double total_score = 0;
  double min_seconds = std::numeric_limits<double>::infinity();
  for (int repeat = 0; repeat < repeat_count; repeat++) {
    const auto start = Clock::now();
    CuMatrix<float> gradient(num_rows, num_classes);
    chain::DenominatorComputation computation(options, graph, batch_size, scores);
    total_score = computation.Forward();
    if (!computation.Backward(/*deriv_weight=*/1, &gradient)) return 1;
    const std::chrono::duration<double> seconds = Clock::now() - start;
    min_seconds = std::min(min_seconds, seconds.count());
  }
  std::cout << std::setprecision(9) << min_seconds << "\n"
            << total_score << "\n"
            << options.leaky_hmm_coefficient << "\n";
  for (int state = 0; state < graph.NumStates(); state++) {
    std::cout << graph.InitialProbs()(state) << "\n";
  }
}
