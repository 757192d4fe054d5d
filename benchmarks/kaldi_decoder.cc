// Times Kaldi's lattice decoder, without determinisation, and prints the minimum time in seconds.
//
// Usage: decoder GRAPH SCORES LATTICES CLASSES SEARCH_BEAM OUTPUT_BEAM MIN_ACTIVE MAX_ACTIVE
//
// For each utterance, SCORES has an int32 frame count and then a float32 matrix with CLASSES
// columns. GRAPH and the output file LATTICES have the format of kaldi_arcs.h.
#include <iostream>
#include <limits>

#include "base/timer.h"
#include "decoder/decodable-matrix.h"
#include "decoder/lattice-faster-decoder.h"
#include "kaldi_arcs.h"

constexpr double kBudgetSeconds = 2;

// Reads the decoding graph. Kaldi reserves label 0 for epsilon, so a label is its class plus 1.
fst::StdConstFst ReadGraph(const char *path) {
  std::ifstream stream(path, std::ios::binary);
  return fst::StdConstFst(ReadFst<fst::StdArc>(stream, [](ArcRecord arc) {
    return fst::StdArc(arc.label + 1, arc.word, -arc.score, arc.dst);
  }));
}

// Returns the negated sum of a weight's graph cost and acoustic cost.
float ComputeScore(kaldi::LatticeWeight weight) { return -weight.Value1() - weight.Value2(); }

// Writes the words and scores of a lattice, with an added final state.
void WriteLattice(const kaldi::Lattice &lattice, std::ostream &stream) {
  const int32_t final_state = lattice.NumStates();
  std::vector<ArcRecord> arcs;
  for (int state = 0; state < lattice.NumStates(); state++) {
    for (fst::ArcIterator<kaldi::Lattice> iter(lattice, state); !iter.Done(); iter.Next()) {
      const kaldi::LatticeArc &arc = iter.Value();
      arcs.push_back({state, arc.nextstate, 0, arc.olabel, ComputeScore(arc.weight)});
    }
    if (lattice.Final(state) != kaldi::LatticeWeight::Zero()) {
      arcs.push_back({state, final_state, -1, -1, ComputeScore(lattice.Final(state))});
    }
  }
  const int32_t arc_count = arcs.size();
  stream.write(reinterpret_cast<const char *>(&arc_count), sizeof(arc_count));
  stream.write(reinterpret_cast<const char *>(arcs.data()), arc_count * sizeof(ArcRecord));
}

int main(int, char **argv) {
  const char *graph_path = argv[1];
  const char *scores_path = argv[2];
  const char *lattices_path = argv[3];
  const int num_classes = std::stoi(argv[4]);
  kaldi::LatticeFasterDecoderConfig config;
  config.beam = std::stof(argv[5]);
  config.lattice_beam = std::stof(argv[6]);
  config.min_active = std::stoi(argv[7]);
  config.max_active = std::stoi(argv[8]);
  const fst::StdConstFst graph = ReadGraph(graph_path);
  kaldi::LatticeFasterDecoder decoder(graph, config);

  double min_seconds = std::numeric_limits<double>::infinity();
  double total_seconds = 0;
  while (total_seconds < kBudgetSeconds) {
    std::ifstream scores_stream(scores_path, std::ios::binary);
    std::ofstream lattices_stream(lattices_path, std::ios::binary);
    double seconds = 0;  // This excludes reading and writing.
    int32_t num_frames;
    while (ReadValues(scores_stream, &num_frames)) {
      kaldi::Matrix<float> scores(num_frames, num_classes);
      for (int t = 0; t < num_frames; t++) {
        ReadValues(scores_stream, scores.RowData(t), num_classes);
      }
      kaldi::DecodableMatrixScaled decodable(scores, /*scale=*/1.0);
      kaldi::Lattice lattice;
      kaldi::Timer timer;
      decoder.Decode(&decodable);
      decoder.GetRawLattice(&lattice);
      seconds += timer.Elapsed();
      WriteLattice(lattice, lattices_stream);
    }
    min_seconds = std::min(min_seconds, seconds);
    total_seconds += seconds;
  }
  std::cout << min_seconds << "\n";
}
