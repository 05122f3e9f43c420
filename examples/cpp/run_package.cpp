// Runs a package that takes token ids and perhaps their mask, and prints the largest output of the last position.
//
//   run_package model.pt2 504 3575 282 4649 314
#include <ATen/core/Tensor.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/ones_like.h>
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>

#include <iostream>
#include <string>
#include <vector>

int main(int argc, char** argv) try {
  if (argc < 3) {
    std::cerr << "Usage: " << argv[0] << " PACKAGE.pt2 TOKEN_ID...\n";
    return 2;
  }
  std::vector<int64_t> ids;
  for (int i = 2; i < argc; ++i) ids.push_back(std::stoll(argv[i]));

  torch::inductor::AOTIModelPackageLoader package(argv[1]);
  std::cout << "built for: " << package.get_metadata()["quantpass.instruction_set"] << "\n";

  std::vector<at::Tensor> inputs = {at::from_blob(ids.data(), {1, int64_t(ids.size())}, at::kLong)};
  if (package.get_metadata()["quantpass.inputs"].find("attention_mask") != std::string::npos)
    inputs.push_back(at::ones_like(inputs[0]));
  const at::Tensor last = package.run(inputs)[0][0].select(0, -1);
  std::cout << "index: " << last.argmax().item<int64_t>() << "\nvalue: " << last.max().item<float>() << "\n";
} catch (const std::exception& error) {
  std::cerr << error.what() << "\n";
  return 1;
}
